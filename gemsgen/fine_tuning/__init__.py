"""`gemsgen.fuse`: leaves out the work of a training step that its loss cannot depend on."""
