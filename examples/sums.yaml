# Sums and differences of two one-digit numbers: easy enough for a 135M model on a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_tokens: 10
max_templates: 256
envs:
  reasoning_gym:
    options:
      datasets:
        chain_sum: {min_terms: 2, max_terms: 2, min_digits: 1, max_digits: 1}
      answer_pattern: '(-?\d+)\.?\s*\Z'  # The number that ends the reply.
      eval_size: 200
    reward_weights: {reward/success: 0.9, reward/answered: 0.1}
