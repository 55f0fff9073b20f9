#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| osc_testkit::fuzz::wire(input));
