"""Replicas of the service layer on Ray Serve. Needs the extra `ray`."""
