"""Offers `check_same` under its former path."""

from forkgym.episodes.observation_comparison import check_same as check_same
