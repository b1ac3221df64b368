// Swagger UI would otherwise send this server's address to validator.swagger.io.
window.ui = SwaggerUIBundle({ url: "openapi.json", dom_id: "#swagger", validatorUrl: null, deepLinking: true });
