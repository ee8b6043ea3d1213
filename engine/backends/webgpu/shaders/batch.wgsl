// The step buffer of gpu/step_buffer.py.
var<storage, read> batch: array<u32>;

// The words of a row.
const TOKEN = 0u;
const POSITION = 1u;
const TABLE = 2u;
const STATE = 3u;
const BEFORE = 4u;
const AFTER = 5u;
const ADAPTER = 6u;
const TOKEN_TYPE = 7u;
const PLACES = 8u;

fn row_word(row: u32, word: u32) -> u32 { return batch[4 + 11 * row + word]; }
