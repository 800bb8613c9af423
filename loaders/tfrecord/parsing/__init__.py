"""Find out which features records have, and parse them."""
