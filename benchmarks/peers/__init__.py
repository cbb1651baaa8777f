"""NeMo Gym and OpenEnv, installed and started for benchmarks and integration tests."""
