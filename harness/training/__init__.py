"""Checks a study, starts or joins Ray, and trains the study's trials with Tune."""
