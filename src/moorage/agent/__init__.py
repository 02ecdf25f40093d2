"""`moorage agent`: what runs on a node. It reports the machine, and may run its workloads too."""
