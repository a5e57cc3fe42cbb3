"""The only code that reads jaxprs. Everything else works on a `Program`."""
