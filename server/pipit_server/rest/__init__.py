"""REST: translations between HTTP dialects and the service layer, one file for each."""
