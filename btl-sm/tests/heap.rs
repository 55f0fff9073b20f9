//! The heap, as its own process and its peers see it.

mod support;

use std::{
    env, fs,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::PathBuf,
    process::Command,
    ptr::NonNull,
    slice,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use btl_sm::{Heap, HeapConfig, Purpose, Sharing, host_id};
use nix::{
    sys::{
        resource::{Resource, UsageWho, getrlimit, getrusage, setrlimit},
        wait::{WaitStatus, waitpid},
    },
    unistd::{ForkResult, fork},
};
use osc_rdma::memory::{Share, SharedMemory, Span};
use proptest::prelude::*;
use support::{alone, message_from_parent, this_test_again};

const MIB: usize = 1 << 20;

fn heap() -> Arc<Heap> {
    Heap::new(HeapConfig::default())
}

fn fill(span: Span, value: u8) {
    // SAFETY: the tests pass live memory that nobody else uses meanwhile.
    unsafe { span.start().write_bytes(value, span.len()) };
}

fn holds(span: Span, value: u8) -> bool {
    // SAFETY: as in `fill`.
    unsafe { slice::from_raw_parts(span.start(), span.len()) == vec![value; span.len()] }
}

fn descriptors() -> Vec<PathBuf> {
    fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// The descriptor of this process's only heap.
fn heap_descriptor(name: &str) -> PathBuf {
    let is_heap = |path: &PathBuf| {
        fs::read_link(path).is_ok_and(|target| target.to_string_lossy().contains(name))
    };
    descriptors().into_iter().find(is_heap).unwrap()
}

/// Gives the descriptor of this process's only heap to another file.
fn take_descriptor(users: &fs::File) {
    let taken = heap_descriptor("memfd:rsrdma");
    let taken = taken.file_name().unwrap().to_str().unwrap().parse().unwrap();
    // SAFETY: this is what a careless program does.
    assert_eq!(unsafe { libc::dup2(users.as_raw_fd(), taken) }, taken);
}

fn heap_file(name: &str) -> fs::Metadata {
    fs::metadata(heap_descriptor(name)).unwrap()
}

fn bytes_in_use() -> usize {
    heap_file("memfd:rsrdma").blocks() as usize * 512
}

/// The bytes of one kind that this process has in memory.
fn resident(kind: &str) -> usize {
    let summary = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let mut words = summary.split_whitespace().skip_while(|&word| word != kind);
    words.nth(1).unwrap().parse::<usize>().unwrap() << 10
}

fn wait_until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition() {
        assert!(Instant::now() < deadline, "it did not happen");
        thread::sleep(Duration::from_millis(20));
    }
}

fn with_limit<T>(resource: Resource, limit: u64, work: impl FnOnce() -> T) -> T {
    let (soft, hard) = getrlimit(resource).unwrap();
    setrlimit(resource, limit, hard).unwrap();
    let result = work();
    setrlimit(resource, soft, hard).unwrap();
    result
}

/// How a forked child ends that exits with 0 if `work` says true.
fn in_forked_child(work: impl FnOnce() -> bool) -> WaitStatus {
    // SAFETY: the only other thread is the test runner, which waits and holds no lock.
    match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => waitpid(child, None).unwrap(),
        // SAFETY: ending the process is always sound.
        ForkResult::Child => unsafe { libc::_exit((!work()).into()) },
    }
}

#[test]
fn another_process_of_the_host_maps_the_very_bytes() {
    if let Some(message) = message_from_parent() {
        let numbers: Vec<u64> = message.split(' ').map(|word| word.parse().unwrap()).collect();
        assert_eq!(numbers[0], host_id());
        let peer = heap();
        let share = Share(bytemuck::cast_slice(&numbers[1..]).try_into().unwrap());
        let mapped = peer.attach(&share, 5000).unwrap().span();
        assert!(holds(mapped, 1));
        return fill(mapped, 2);
    }
    let owner = heap();
    let _in_the_first_chunk = owner.allocate(100, 1).unwrap();
    let block = owner.allocate(8 * MIB, 1).unwrap();
    fill(block.span(), 1);
    let part = block.span().slice(MIB + 3, 5000).unwrap();
    let share: [u64; 6] = bytemuck::cast(owner.export(part).unwrap().0);
    let words: Vec<_> = [host_id()].iter().chain(&share).map(u64::to_string).collect();
    assert!(this_test_again(&words.join(" ")).output().unwrap().status.success());
    assert!(holds(part, 2));
    assert!(holds(block.span().slice(0, MIB + 3).unwrap(), 1));
}

#[test]
fn only_the_heaps_own_memory_is_exported_attached_or_freed() {
    let (owner, peer) = (heap(), heap());
    let block = owner.allocate(4096, 1).unwrap();
    let mut private = [0; 8];
    assert_eq!(owner.export(Span::new(private.as_mut_ptr(), 8)), None);
    assert_eq!(owner.export(Span::new(block.span().start(), 1 << 30)), None);
    assert_eq!(peer.export(block.span()), None);

    let share = owner.export(block.span()).unwrap();
    assert_eq!(owner.attach(&share, 4096).unwrap().span(), block.span());
    assert!(peer.attach(&share, 1 << 30).is_err());
    assert!(peer.attach(&Share([0; 48]), 1).is_err());

    let once = owner.alloc(0, 1, Sharing::Shared).unwrap();
    // SAFETY: nobody uses the block, and a heap ignores the other pointers.
    let freed = unsafe { [NonNull::from(&mut private[0]), once, once].map(|at| owner.free(at)) };
    assert_eq!(freed, [false, true, false]);
}

#[test]
fn a_share_does_not_open_the_next_user_of_its_descriptor() {
    alone(|| {
        let share = {
            let gone = heap();
            gone.export(gone.allocate(64, 1).unwrap().span()).unwrap()
        };
        let _successor = heap().allocate(64, 1).unwrap();
        let error = heap().attach(&share, 64).unwrap_err();
        assert!(error.to_string().contains("not the file that was shared"), "{error}");
    });
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, failure_persistence: None, ..Default::default() })]

    #[test]
    fn live_blocks_are_aligned_and_keep_their_contents(
        steps in prop::collection::vec((0..22u32, 0..4096usize, 0..24u32, any::<Option<u8>>()), 1..80)
    ) {
        let heap = heap();
        let mut live = Vec::new();
        for (value, (magnitude, extra, align, free)) in (1u8..).zip(steps) {
            let block = heap.allocate((1 << magnitude) + extra, 1 << align).unwrap();
            prop_assert_eq!(block.span().start().addr() % (1 << align).max(64), 0);
            fill(block.span(), value);
            live.push((block, value));
            if let Some(index) = free {
                live.swap_remove(usize::from(index) % live.len());
            }
            if value % 16 == 0 {
                // A failure empties the cache, and so punches holes beside live blocks.
                prop_assert!(heap.allocate(1 << 60, 1).is_err());
            }
        }
        prop_assert!(live.iter().all(|(block, value)| holds(block.span(), *value)));
    }
}

#[test]
fn cycles_take_no_page_fault_mapping_or_descriptor() {
    alone(|| {
        let (owner, peer) = (heap(), heap());
        let cycle = |round: usize| {
            let block = owner.allocate(4 * MIB - round % 1000, 64).unwrap();
            let share = owner.export(block.span()).unwrap();
            for view in [block.span(), peer.attach(&share, block.span().len()).unwrap().span()] {
                fill(view.slice(round % 1000 * 4096, 1).unwrap(), 1);
            }
        };
        let mappings = || fs::read_to_string("/proc/self/maps").unwrap().matches("rsrdma").count();
        let footprint = || (descriptors().len(), mappings(), bytes_in_use());
        let faults = || getrusage(UsageWho::RUSAGE_THREAD).unwrap().minor_page_faults();
        (0..1000).for_each(cycle);
        let (before, faults_before) = (footprint(), faults());
        (0..10_000).for_each(cycle);
        // A few are the kernel's own doing, such as moving a page. Ours would be thousands.
        assert!(faults() - faults_before < 100);
        assert_eq!(footprint(), before);
    });
}

/// Fills and frees one large block, and then many small ones. `check` runs after each.
fn fill_and_free(heap: &Heap, check: impl Fn()) {
    for (count, len) in [(1, 48 * MIB), (50_000, 1000)] {
        let blocks: Vec<_> = (0..count).map(|_| heap.allocate(len, 1).unwrap()).collect();
        blocks.iter().for_each(|block| fill(block.span(), 1));
        assert!(bytes_in_use() >= count * len);
        drop(blocks);
        check();
    }
}

#[test]
fn freed_memory_goes_back_to_the_system_with_no_further_call() {
    alone(|| fill_and_free(&heap(), || wait_until(|| bytes_in_use() <= 34 * MIB)));
}

#[test]
fn freed_memory_goes_back_at_once_without_the_thread_or_under_an_address_limit() {
    alone(|| {
        let check = || assert!(bytes_in_use() <= 34 * MIB, "{} bytes stay", bytes_in_use());
        fill_and_free(
            &Heap::new(HeapConfig { background_thread: false, ..Default::default() }),
            check,
        );
        with_limit(Resource::RLIMIT_AS, 4 << 30, || fill_and_free(&heap(), check));
    });
}

#[test]
fn a_large_block_is_reused_as_zeros_with_its_pages() {
    alone(|| {
        let heap = heap();
        fill(heap.allocate(100 * MIB, 1).unwrap().span(), 1);
        let again = heap.allocate(90 * MIB, 1).unwrap();
        assert!(bytes_in_use() >= 90 * MIB);
        assert!(holds(again.span(), 0));
        drop(again);
        heap.trim();
        assert_eq!(bytes_in_use(), 0);
    });
}

#[test]
#[ignore = "needs Linux 6.1 with transparent huge pages"]
fn memory_in_use_gets_huge_pages_in_every_process_and_untouched_memory_gets_none() {
    alone(|| {
        let (owner, peer, huge_bytes) = (heap(), heap(), || resident("ShmemPmdMapped:"));
        let block = owner.allocate(40 * MIB, 1).unwrap();
        let (sparse, to_huge_page) = (block.span(), block.span().start().align_offset(2 * MIB));
        let full = sparse.slice(30 * MIB + to_huge_page, 8 * MIB).unwrap();
        (0..30).for_each(|mib| fill(sparse.slice(mib * MIB, 1).unwrap(), 1));
        fill(full, 2);
        let before = bytes_in_use();
        wait_until(|| holds(full, 2) && huge_bytes() >= 8 * MIB);
        assert_eq!(bytes_in_use(), before);
        let view = peer.attach(&owner.export(full).unwrap(), full.len()).unwrap();
        assert!(holds(view.span(), 2) && huge_bytes() >= 16 * MIB);

        let private = owner.allocate_private(40 * MIB, 1).unwrap();
        fill(private.span(), 3);
        wait_until(|| resident("AnonHugePages:") >= 40 * MIB);
        assert!(holds(private.span(), 3));
    });
}

#[test]
fn private_blocks_are_reused_as_zeros_and_go_back_to_the_system() {
    alone(|| {
        let (heap, before) = (heap(), resident("Anonymous:"));
        let grown = || resident("Anonymous:").saturating_sub(before);
        let block = heap.allocate_private(200 * MIB + 5, 1).unwrap();
        assert_eq!(heap.export(block.span()), None);
        for (offset, len) in [(MIB + 1, 60 * MIB), (200 * MIB, 5)] {
            fill(block.span().slice(offset, len).unwrap(), 1);
        }
        drop(block);
        let again = heap.allocate_private(200 * MIB + 3, 1).unwrap();
        assert!((60 * MIB..70 * MIB).contains(&grown()), "{} bytes", grown());
        assert!(holds(again.span(), 0));
        drop(again);
        wait_until(|| grown() < 10 * MIB);
    });
}

#[test]
fn a_file_that_takes_the_heaps_descriptor_is_left_alone() {
    alone(|| {
        let heap = heap();
        let block = heap.allocate(40 * MIB, 1).unwrap();
        fill(block.span(), 1);
        let path = env::temp_dir().join(format!("btl-sm-test-{}", std::process::id()));
        fs::write(&path, vec![7; MIB]).unwrap();
        let users = fs::File::options().read(true).write(true).open(&path).unwrap();
        take_descriptor(&users);

        let error = heap.allocate(100 * MIB, 1).unwrap_err();
        assert!(error.to_string().contains("closed its descriptor"), "{error}");
        drop(block);
        assert!(holds(heap.allocate(40 * MIB, 1).unwrap().span(), 0));
        heap.trim();
        assert!(fs::read(&path).unwrap() == vec![7; MIB]);
        fs::remove_file(path).unwrap();
    });
}

#[test]
fn absurd_requests_are_errors() {
    let heap = heap();
    for (len, align) in
        [(usize::MAX, 1), (1 << 63, 1), (1 << 46, 1), (1, 1 << 63), (1, 1 << 60), (1, 3)]
    {
        assert!(heap.alloc(len, align, Sharing::Shared).is_err(), "{len} bytes aligned to {align}");
    }
    assert_eq!(heap.alloc(1, 1 << 30, Sharing::Shared).unwrap().addr().get() % (1 << 30), 0);
}

#[test]
fn each_resource_limit_gives_its_error_and_the_heap_recovers() {
    alone(|| {
        const LEN: usize = 2 << 30;
        for (resource, limit, cause) in [
            (Resource::RLIMIT_NOFILE, 0, "Too many open files"),
            (Resource::RLIMIT_FSIZE, 0, "ulimit -f"),
            // It binds `malloc` too, in every thread, so some room has to stay.
            (Resource::RLIMIT_AS, LEN as u64, "Cannot allocate memory"),
        ] {
            let heap = heap();
            let error = with_limit(resource, limit, || heap.allocate(LEN, 1)).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
            fill(heap.allocate(LEN, 1).unwrap().span().slice(LEN - MIB, MIB).unwrap(), 1);
        }
    });
}

#[test]
fn growth_shrinks_to_what_a_limit_allows() {
    alone(|| {
        with_limit(Resource::RLIMIT_FSIZE, 10 * MIB as u64, || heap().allocate(9 * MIB, 1))
            .unwrap();
    });
}

#[test]
fn a_backing_directory_gets_a_nameless_private_file_with_its_room_reserved() {
    alone(|| {
        let directory = env::temp_dir().join(format!("btl-sm-test-{}", std::process::id()));
        let owner = Heap::new(HeapConfig {
            backing_directory: Some(directory.clone()),
            ..Default::default()
        });
        let missing = owner.allocate(MIB, 1).unwrap_err();
        assert!(missing.to_string().contains(directory.to_str().unwrap()), "{missing}");

        fs::create_dir(&directory).unwrap();
        let block = owner.allocate(5 * MIB, 1).unwrap();
        let file = heap_file("btl-sm-test");
        fs::remove_dir(&directory).expect("the directory is empty");
        assert!(file.blocks() as usize * 512 >= 5 * MIB);
        assert_eq!(file.mode() & 0o777, 0o600);
        let peer = heap();
        fill(peer.attach(&owner.export(block.span()).unwrap(), 5 * MIB).unwrap().span(), 7);
        assert!(holds(block.span(), 7));
    });
}

#[test]
fn the_file_is_private_and_closed_on_exec() {
    alone(|| {
        let _block = heap().allocate(1, 1).unwrap();
        assert_eq!(heap_file("memfd:rsrdma").mode() & 0o777, 0o600);
        let listing = Command::new("ls").args(["-l", "/proc/self/fd/"]).output().unwrap().stdout;
        let listing = String::from_utf8(listing).unwrap();
        assert!(listing.contains("pipe:") && !listing.contains("memfd:"), "{listing}");
    });
}

fn exits_with_zero(status: WaitStatus) -> bool {
    matches!(status, WaitStatus::Exited(_, 0))
}

fn heap_like_malloc() -> Arc<Heap> {
    Heap::new(HeapConfig { purpose: Purpose::Malloc, ..Default::default() })
}

#[test]
fn a_forked_child_shares_windows_and_cannot_use_the_heap() {
    alone(|| {
        let (owner, peer) = (heap(), heap());
        let block = owner.allocate(MIB, 1).unwrap();
        let view = peer.attach(&owner.export(block.span()).unwrap(), MIB).unwrap();
        assert!(exits_with_zero(in_forked_child(|| {
            fill(view.span(), 1);
            // SAFETY: the child does not use the block again.
            let freed = unsafe { owner.free(NonNull::new(block.span().start()).unwrap()) };
            !freed && owner.alloc(1, 1, Sharing::Shared).is_err()
        })));
        assert!(holds(block.span(), 1));
    });
}

#[test]
fn a_forked_child_gets_its_snapshot_after_the_program_has_taken_the_descriptor() {
    alone(|| {
        let block = heap_like_malloc().allocate(MIB, 1).unwrap();
        fill(block.span(), 1);
        take_descriptor(&fs::File::open("/dev/zero").unwrap());
        assert!(exits_with_zero(in_forked_child(|| {
            let is_inherited = holds(block.span(), 1);
            fill(block.span(), 2);
            is_inherited
        })));
        assert!(holds(block.span(), 1));
    });
}

#[test]
fn a_forked_child_that_cannot_have_its_snapshot_ends() {
    alone(|| {
        let _block = heap_like_malloc().allocate(MIB, 1).unwrap();
        let status = with_limit(Resource::RLIMIT_NOFILE, 0, || in_forked_child(|| true));
        assert!(matches!(status, WaitStatus::Exited(_, 1)), "{status:?}");
    });
}

#[test]
fn dropped_pages_stay_reserved_in_a_backing_directory() {
    alone(|| {
        let (purpose, backing_directory) = (Purpose::Malloc, Some("/dev/shm".into()));
        let heap = Heap::new(HeapConfig { purpose, backing_directory, ..Default::default() });
        let block = heap.allocate(MIB, 1).unwrap();
        fill(block.span(), 1);
        let (start, blocks) = (block.span().start().addr(), heap_file("/dev/shm/").blocks());
        // SAFETY: the contents are this test's to give up.
        unsafe { btl_sm::zero_dropped_pages(start..start + MIB) };
        assert_eq!(heap_file("/dev/shm/").blocks(), blocks);
        assert!(holds(block.span(), 0));
    });
}
