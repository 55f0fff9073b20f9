//! Registrations are shared, counted, and never stale.

use btl_ofi::{Config, MrMode, OfiDriver};
use memmap2::{MmapMut, MmapRaw};
use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};
use osc_rdma::{
    btl::{BtlError, Driver, Event, Token},
    memory::Span,
};
use osc_testkit::Watchdog;

use crate::support::{Group, config, plain_tcp, until};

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

/// A limit on locked memory, until it is dropped. The thread gives up root's exemption from it.
struct LockedLimit;

impl LockedLimit {
    fn set(bytes: usize) -> Self {
        const VERSION_3: u32 = 0x2008_0522;
        let (header, no_capabilities) = ([VERSION_3, 0], [0_u32; 6]);
        // SAFETY: the arrays have the layouts that the call takes.
        assert_eq!(unsafe { libc::syscall(libc::SYS_capset, &header, &no_capabilities) }, 0);
        setrlimit(Resource::RLIMIT_MEMLOCK, bytes as u64, RLIM_INFINITY).unwrap();
        Self
    }
}

impl Drop for LockedLimit {
    fn drop(&mut self) {
        setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY).unwrap();
    }
}

fn locked_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}

#[test]
#[ignore = "needs an RDMA device: make test-verbs"]
fn verbs_sends_messages_when_nothing_more_can_be_registered() {
    /// For two transports, nearly all of it for the buffers of `ofi_rxm`.
    const LIMIT: usize = 96 << 20;
    const IS_ALONE: &str = "BTL_OFI_TEST_IS_ALONE";
    // The kernel refuses a device that an earlier test has opened with other capabilities.
    if std::env::var_os(IS_ALONE).is_none() {
        let mut again = osc_testkit::this_test_alone();
        return assert!(
            again.args(["--ignored", "--nocapture"]).env(IS_ALONE, "1").status().unwrap().success()
        );
    }
    let _watchdog = Watchdog::start();
    let (small, large, origin) = (Pages::new(UNIT), Pages::new(LIMIT), Pages::new(UNIT));
    let _limit = LockedLimit::set(LIMIT);
    let mut group = Group::new(&config("verbs;ofi_rxm", MrMode::Auto), 2);
    println!("{} KiB are locked after opening", locked_bytes() >> 10);
    let (registration, target) = group.register(small.span(0, UNIT));

    // SAFETY: the memory outlives the group.
    let mut register = |len| unsafe { group.0[0].register(large.span(0, len)) };
    assert!(matches!(register(LIMIT), Err(BtlError::Unregistered(_))));
    // Take all that is left, before any message has been sent.
    let _rest = (1..LIMIT / UNIT).rev().find_map(|units| register(units * UNIT).ok()).unwrap();

    // SAFETY: the memory outlives the group.
    let outcome = unsafe { group.0[0].write(origin.span(0, UNIT), target, Token(0)) };
    assert!(matches!(outcome, Err(BtlError::Unregistered(_))), "{outcome:?}");
    for len in [1, 5000, group.0[0].capabilities().max_message] {
        // Its one long buffer comes back with a poll.
        until(|| (group.0[0].poll().is_none() && group.send(1, len)).then_some(()));
        assert!(matches!(group.event(), (1, Event::Message(message)) if message.len() == len));
    }
    group.0[1].deregister(registration);
}

#[test]
#[ignore = "needs an RDMA device: make test-verbs"]
fn verbs_does_not_open_if_its_provider_could_not_send() {
    let _watchdog = Watchdog::start();
    // Too little for either of the two pools of `ofi_rxm`, and enough for one.
    for limit in [8 << 20, 24 << 20] {
        let _limit = LockedLimit::set(limit);
        let mut driver = OfiDriver::new(config("verbs;ofi_rxm", MrMode::Auto));
        let error = driver.open("verbs;ofi_rxm").err().expect("it must not open").to_string();
        println!("{error}");
        assert!(error.contains("ulimit -l") && error.contains("memory"), "{error}");
    }
}
