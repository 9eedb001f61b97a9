"""The intermediate representations: graph, program and kernel."""
