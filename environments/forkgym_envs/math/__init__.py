"""Mathematics problems with one final answer."""
