#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| freshtls::fuzzing::env_file(bytes));
