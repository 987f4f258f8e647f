"""Changes to Dynamo's graph that come before its regions are chosen."""
