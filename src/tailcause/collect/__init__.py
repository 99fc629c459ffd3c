"""Sources of measurements. Each says what it could not see."""
