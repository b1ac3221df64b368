# Replicas on GPUs and one builder, for a PostgreSQL database and an S3 bucket that you provide.
# Copy secrets.example.env to secrets.env, fill it in, name your images below, and run `kubectl apply -k` on this folder.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - replicas.yaml
  - builder.yaml
images:
  - name: adframe
    newName: registry.example.com/adframe
# A change to either gives it a new name, and so rolls the pods.
secretGenerator:
  - name: adframe
    envs: [secrets.env]
configMapGenerator:
  - name: adframe
    literals:
      - ADFRAME_STORE_URL=s3://your-bucket/adframe
      - ADFRAME_REBUILDS__HERE=false
      - ADFRAME_REQUIRE_API_TOKEN=true
      - AWS_DEFAULT_REGION=us-east-1
