"""The two batch types, and a request's way into them. Front ends use it, so it imports no PyTorch."""
