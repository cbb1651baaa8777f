"""Says why rewards are zero and why a run is slow, for reports and the web page."""
