"""Factorings, and inverses and Schur complements at any rank."""
