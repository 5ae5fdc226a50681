"""The layouts of detectors' outputs, and the steps that they share."""
