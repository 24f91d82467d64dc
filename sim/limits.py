"""The largest inputs that ctaflow takes. Past one, it refuses before it allocates anything."""

MAX_TOKENS = 2**24
MAX_REQUESTS = 2**16
MAX_TRAFFIC_REQUESTS = 2**20
MAX_BATCH_TOKENS = 2**20
MAX_WIDTH = 2**20
MAX_LAYERS = 256
MAX_BLOCKS = 256
MAX_DEVICES = 256
MAX_REPEATS = 1_000_000
MAX_OPERATIONS = 50_000
"""Operations in one plan."""
MAX_CTAS = 4_000_000
"""CTAs in one run on GPUs, or in one trace."""
MAX_LAUNCHES = 200_000
"""Launches in one run on GPUs, or in one trace."""
SIMULATION_FACTOR = 5
"""A simulation with no trace may have this many times as many of both, and then takes a few minutes."""
MAX_SWEEP_POINTS = 1_000_000
MAX_FILE_BYTES = 64 * 2**20
"""A log or a case table. Weights and traces may be larger."""
MAX_TRAFFIC_BYTES = 512 * 2**20
MAX_TOML_BYTES = 2**20
"""A profile or a study, whose parser is slower."""
MAX_CONFIG_BYTES = 4 * 2**20
MAX_LINES = 2**20
"""In any of those files: as many as a spreadsheet has rows."""
MAX_TABLE_COLUMNS = 1_000
MAX_TABLE_CELLS = 20_000_000
MAX_JOBS = 1024
