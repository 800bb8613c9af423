"""Sources, plans and their order. Nothing here knows a file format or imports a framework."""
