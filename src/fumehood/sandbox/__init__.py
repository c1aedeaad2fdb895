"""Joins the workspace, the wall, the gateway, the browser and the record into one Sandbox."""
