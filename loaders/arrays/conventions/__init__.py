"""Say what a dataset means, with one module for each convention that writers follow."""
