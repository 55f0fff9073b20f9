//! Registrations are shared, counted, and never stale.

use btl_ofi::{Config, MrMode};
use memmap2::{MmapMut, MmapRaw};
use osc_rdma::memory::Span;

use crate::support::{Group, config, plain_tcp};

/// A whole number of pages on any machine.
const UNIT: usize = 64 << 10;

struct Pages(MmapRaw);

impl Pages {
    fn new(len: usize) -> Self {
        Self(MmapMut::map_anon(len).unwrap().into())
    }

    fn span(&self, offset: usize, len: usize) -> Span {
        Span::new(self.0.as_mut_ptr(), self.0.len()).slice(offset, len).unwrap()
    }

    fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        // SAFETY: the tests look only while no transfer is under way.
        unsafe { std::slice::from_raw_parts(self.span(offset, len).start(), len) }
    }

    /// Puts new pages that hold `byte` at the same addresses, as `free` and `malloc` may.
    fn replace(&mut self, offset: usize, len: usize, byte: u8) {
        let start = self.span(offset, len).start();
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the range is this mapping's, and nothing borrows it.
        unsafe {
            let new =
                libc::mmap(start.cast(), len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
            assert_eq!(new.cast(), start);
            start.write_bytes(byte, len);
        }
    }
}

pub fn a_registration_is_shared_until_its_last_user_leaves(config: &Config) {
    let pages = Pages::new(2 * UNIT);
    let mut group = Group::new(config, 2);
    let (first, _) = group.register(pages.span(8, 16));
    let (second, target) = group.register(pages.span(100, 3));
    let (apart, _) = group.register(pages.span(UNIT, 16));
    assert_eq!(first.key, second.key);
    assert_ne!(first.key, apart.key);

    group.0[1].deregister(first);
    group.write(b"abc", target).unwrap();
    assert_eq!(pages.bytes(99, 5), b"\0abc\0");
}

pub fn a_new_window_at_an_old_address_gets_the_new_pages(config: &Config) {
    let mut pages = Pages::new(2 * UNIT);
    let mut group = Group::new(config, 2);
    let (whole, _) = group.register(pages.span(0, 2 * UNIT));
    let (survivor, old_target) = group.register(pages.span(UNIT + 8, 3));
    assert_eq!(whole.key, survivor.key);
    group.0[1].deregister(whole);
    pages.replace(0, UNIT, 0);

    let (newcomer, new_target) = group.register(pages.span(0, 3));
    assert_ne!(newcomer.key, survivor.key);
    group.write(b"new", new_target).unwrap();
    group.write(b"old", old_target).unwrap();
    assert_eq!([pages.bytes(0, 3), pages.bytes(UNIT + 8, 3)], [b"new", b"old"]);
}

pub fn a_new_origin_at_an_old_address_sends_the_new_pages(config: &Config) {
    let (mut origin, window) = (Pages::new(UNIT), Pages::new(UNIT));
    let mut group = Group::new(config, 2);
    let (_registration, target) = group.register(window.span(0, UNIT));
    for byte in 1..=3 {
        origin.replace(0, UNIT, byte);
        group.write(origin.bytes(0, UNIT), target).unwrap();
        assert!(window.bytes(0, UNIT) == [byte; UNIT]);
    }
}

pub fn an_origin_may_be_read_only(config: &Config) {
    static ORIGIN: [u8; UNIT] = [5; UNIT];
    let window = Pages::new(UNIT);
    let mut group = Group::new(config, 2);
    let (_registration, target) = group.register(window.span(0, UNIT));
    group.write(&ORIGIN, target).unwrap();
    assert!(window.bytes(0, UNIT) == ORIGIN);
}

fn a_write_to_closed_memory_fails_in_libfabrics_words(provider: &str) {
    let window = Pages::new(UNIT);
    let mut group = Group::new(&config(provider, MrMode::Auto), 2);
    let (registration, target) = group.register(window.span(0, 3));
    group.write(b"yes", target).unwrap();
    group.0[1].deregister(registration);
    let error = group.write(b"no!", target).unwrap_err().to_string();
    println!("{error}");
    assert!(
        error.starts_with("a fabric write failed: ") && error.contains("(libfabric, "),
        "{error}"
    );
    assert_eq!(window.bytes(0, 3), b"yes");
}

/// Not on `shm`, which checks no key.
#[test]
fn software_providers_refuse_closed_memory() {
    for provider in [plain_tcp(), "tcp;ofi_rxm", "sockets"] {
        a_write_to_closed_memory_fails_in_libfabrics_words(provider);
    }
}

#[test]
#[ignore = "needs an RDMA device: make test-verbs"]
fn verbs_refuses_closed_memory() {
    a_write_to_closed_memory_fails_in_libfabrics_words("verbs;ofi_rxm");
}
