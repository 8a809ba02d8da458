"""The process that runs the engine for one cinder-backup process. All its jobs share one budget."""
