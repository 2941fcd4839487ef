"""What every exported method promises, for any LightningModule and any supported Trainer."""
