"""The HTTP service. `lvqserve.service.bento` is what BentoML loads."""
