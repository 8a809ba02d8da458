"""The process in a Job's pod, which carries out one order of the operator."""
