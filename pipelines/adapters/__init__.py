"""LoRAs and their relatives: from a file to the changes that it makes to placed networks."""
