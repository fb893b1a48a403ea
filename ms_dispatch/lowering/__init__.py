"""What turns a node into tasks: the context of a lowering, and the emitters that families share."""
