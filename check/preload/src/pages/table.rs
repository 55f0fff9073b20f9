//! The watched pages, and the one lock under which they open and close.
//!
//! Its holder must not allocate: a thread that has faulted inside the allocator may be waiting for it.

use std::{
    cell::UnsafeCell,
    ops::Range,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use arrayvec::ArrayVec;
use libc::{PROT_EXEC, PROT_NONE, PROT_READ, PROT_WRITE};

use super::{
    PAGE, SIGNAL_STACK,
    budget::{self, Account},
    dispatch, load_range, raw, requests, store_range,
};
use crate::thread::Thread;

const MOST_PAGES: usize = 1024;
const MOST_PAGES_OF_BUFFER: usize = 8;
const OPEN: i32 = PROT_READ | PROT_WRITE;

struct Page {
    address: usize,
    is_in_window: bool,
    /// How many origin buffers it has, and how many result buffers.
    buffers: [u32; 2],
    /// At zero it stays open.
    faults_left: usize,
    is_lent: bool,
    protection: i32,
    /// `PROT_EXEC` on a stack that has it.
    extra: i32,
}

impl Page {
    fn account(&self) -> &'static Account {
        if self.is_in_window { &budget::WINDOWS } else { &budget::BUFFERS }
    }

    fn is_in(&self, range: &Range<usize>) -> bool {
        range.start < self.address + PAGE && self.address < range.end
    }

    fn protect(&mut self, protection: i32) {
        if std::mem::replace(&mut self.protection, protection) == protection {
            return;
        }
        self.account().charge(budget::PROTECTION);
        let extra = if protection == OPEN { self.extra } else { 0 };
        if raw::system_call(libc::SYS_mprotect, [self.address, PAGE, (protection | extra) as usize])
            != 0
        {
            // It is part of a huge page, or the process has too many mappings.
            self.protection = OPEN;
            self.give_up();
        }
    }

    fn give_up(&mut self) {
        self.faults_left = 0;
        HAS_MISSED.fetch_or(self.is_in_window, SeqCst);
        self.protect(OPEN);
    }

    /// Opens it after a fault, until the next [`settle`].
    fn lend(&mut self) {
        self.account().charge(budget::FAULT - 2 * budget::PROTECTION);
        self.faults_left = self.faults_left.saturating_sub(1);
        self.is_lent = true;
        self.protect(OPEN);
        if self.faults_left == 0 || self.account().is_exhausted() {
            self.give_up();
        }
    }
}

struct Table {
    /// Sorted by address.
    pages: ArrayVec<Page, MOST_PAGES>,
    /// Until when another process needs them all open.
    open_until: Option<Instant>,
}

struct Locked(UnsafeCell<Table>);

// SAFETY: only the thread that `OWNER` names uses the table.
unsafe impl Sync for Locked {}

static TABLE: Locked =
    Locked(UnsafeCell::new(Table { pages: ArrayVec::new_const(), open_until: None }));
static OWNER: AtomicUsize = AtomicUsize::new(0);

/// Whether a thread must take the lock before it runs the program's code.
static IS_UNSETTLED: AtomicBool = AtomicBool::new(false);
static HAS_PAGES: AtomicBool = AtomicBool::new(false);
/// Whether a page is open only because of a system call.
static IS_PINNED_OPEN: AtomicBool = AtomicBool::new(false);
/// Whether a page has been opened behind the table's back.
static IS_STALE: AtomicBool = AtomicBool::new(false);
/// Whether a window's page has been given up since they were last chosen.
static HAS_MISSED: AtomicBool = AtomicBool::new(false);
/// How often pages have left the table.
static REMOVALS: AtomicU64 = AtomicU64::new(0);
static STACKS_EXECUTE: OnceLock<bool> = OnceLock::new();

pub fn holds_lock() -> bool {
    OWNER.load(SeqCst) == raw::thread_pointer()
}

fn lock() {
    while OWNER.compare_exchange(0, raw::thread_pointer(), SeqCst, SeqCst).is_err() {
        raw::system_call(libc::SYS_sched_yield, []);
    }
}

/// It gives nothing to a signal's handler that has interrupted the lock's holder.
fn with_table<T>(body: impl FnOnce(&mut Table) -> T) -> Option<T> {
    if holds_lock() {
        return None;
    }
    lock();
    // SAFETY: this thread has just taken the lock.
    let answer = body(unsafe { &mut *TABLE.0.get() });
    OWNER.store(0, SeqCst);
    Some(answer)
}

impl Table {
    fn find(&mut self, address: usize) -> Option<&mut Page> {
        let index = self.pages.binary_search_by_key(&(address & !(PAGE - 1)), |page| page.address);
        self.pages.get_mut(index.ok()?)
    }

    /// The page at this address, which is added if it can be watched.
    fn find_or_add(&mut self, address: usize, account: &Account) -> Option<&mut Page> {
        IS_UNSETTLED.store(true, SeqCst);
        let index = match self.pages.binary_search_by_key(&address, |page| page.address) {
            Ok(index) => return self.pages.get_mut(index),
            Err(index) => index,
        };
        let is_in_stack = || Thread::all().any(|thread| thread.stack().contains(&address));
        let extra = if stacks_execute() && is_in_stack() { PROT_EXEC } else { 0 };
        let page = Page {
            address,
            is_in_window: false,
            buffers: [0; 2],
            faults_left: 0,
            is_lent: false,
            protection: OPEN,
            extra,
        };
        account.charge(budget::PROTECTION);
        let is_needed = Thread::all().any(|thread| page.is_in(&load_range(&thread.watch.own_data)));
        (!is_needed && is_writable(address)).then_some(())?;
        self.pages.try_insert(index, page).ok()?;
        HAS_PAGES.store(true, SeqCst);
        self.pages.get_mut(index)
    }

    fn open_unused(&mut self) {
        self.pages.retain(|page| {
            let is_used = page.is_in_window || page.buffers != [0; 2];
            if !is_used {
                page.protect(OPEN);
                REMOVALS.fetch_add(1, SeqCst);
            }
            is_used
        });
        HAS_PAGES.store(!self.pages.is_empty(), SeqCst);
    }

    /// Closes what nobody needs open.
    fn close(&mut self) {
        self.open_until = self.open_until.filter(|&until| Instant::now() < until);
        let (is_stale, mut is_pinned_open) = (IS_STALE.swap(false, SeqCst), false);
        for page in self.pages.iter_mut().filter(|page| page.faults_left > 0 && !page.is_lent) {
            let wanted =
                if page.is_in_window || page.buffers[1] > 0 { PROT_NONE } else { PROT_READ };
            if is_stale {
                page.protect(OPEN);
            }
            if page.protection == wanted || self.open_until.is_some() {
                continue;
            }
            let mut pins = Thread::all().flat_map(|thread| &thread.watch.pins);
            match pins.any(|pin| page.is_in(&load_range(pin))) {
                true => is_pinned_open = true,
                false => page.protect(wanted),
            }
        }
        IS_PINNED_OPEN.store(is_pinned_open, SeqCst);
    }

    fn settle(&mut self) {
        self.pages.iter_mut().for_each(|page| page.is_lent = false);
        self.close();
        HAS_MISSED.fetch_or(self.open_until.is_some(), SeqCst);
        IS_UNSETTLED.store(self.open_until.is_some(), SeqCst);
    }

    fn lend(&mut self, address: usize) -> bool {
        let Some(page) = self.find(address) else { return false };
        IS_UNSETTLED.store(true, SeqCst);
        requests::pause_others();
        page.lend();
        true
    }
}

/// Whether a page is plain memory that may be written, so that opening it restores its protection.
fn is_writable(address: usize) -> bool {
    raw::system_call(libc::SYS_madvise, [address, PAGE, libc::MADV_POPULATE_WRITE as usize]) == 0
}

pub fn stacks_execute() -> bool {
    STACKS_EXECUTE.get() == Some(&true)
}

pub fn can_probe() -> bool {
    is_writable(raw::address(&OWNER) & !(PAGE - 1))
}

pub fn prepare() {
    // Nested functions of GNU C and Fortran put code there.
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    STACKS_EXECUTE.get_or_init(|| {
        maps.lines().any(|line| line.ends_with("[stack]") && line.contains(" rwxp "))
    });
    requests::prepare_pauses();
}

/// Closes all that should be, before the calling thread returns to the program's code.
#[inline]
pub fn settle(thread: &Thread) {
    extern "C" fn settle_now() {
        with_table(Table::settle);
    }
    if !IS_UNSETTLED.load(SeqCst) || !dispatch::is_diverting() {
        return;
    }
    let stack = thread.watch.signal_stack.load(SeqCst);
    if stack != 0 {
        // SAFETY: that is this thread's signal stack. Its usual one may be about to close.
        unsafe { raw::on_stack(stack..stack + SIGNAL_STACK, settle_now) }
    }
}

pub fn is_watched(address: usize) -> bool {
    with_table(|table| table.find(address).is_some()) == Some(true)
}

pub fn removals() -> u64 {
    REMOVALS.load(SeqCst)
}

/// Opens the page of a library's fault until some thread settles. False if it is none of ours.
pub fn lend(address: usize) -> bool {
    with_table(|table| table.lend(address)).unwrap_or_else(|| {
        IS_STALE.store(true, SeqCst);
        IS_UNSETTLED.store(true, SeqCst);
        raw::system_call(libc::SYS_mprotect, [address & !(PAGE - 1), PAGE, OPEN as usize]) == 0
    })
}

/// Opens a page for one instruction, and keeps the lock until [`end_step`]. False if the page is none of ours.
///
/// # Safety
/// The thread must be about to step, and hold the lock only if that is for the same step.
pub unsafe fn open_for_step(address: usize) -> bool {
    if !holds_lock() {
        lock();
    }
    // SAFETY: the caller's promise.
    unsafe { (*TABLE.0.get()).lend(address) }
}

/// # Safety
/// The thread must hold the lock by [`open_for_step`].
pub unsafe fn end_step() {
    // SAFETY: the caller's promise.
    unsafe { (*TABLE.0.get()).settle() };
    OWNER.store(0, SeqCst);
}

/// Leaves pages open until they are next chosen.
pub fn give_up(range: Range<usize>) {
    with_table(|table| {
        table.pages.iter_mut().filter(|page| page.is_in(&range)).for_each(Page::give_up)
    });
}

/// Opens pages that are about to change their mapping or their owner.
pub fn forget(range: Range<usize>) {
    if !HAS_PAGES.load(SeqCst) {
        return;
    }
    with_table(|table| {
        for page in table.pages.iter_mut().filter(|page| page.is_in(&range)) {
            (page.is_in_window, page.buffers) = (false, [0; 2]);
        }
        table.open_unused();
    });
}

/// Opens all pages for a while, for another process.
pub fn open_all_for(time: Duration) {
    with_table(|table| {
        table.open_until = Some(Instant::now() + time);
        IS_UNSETTLED.store(true, SeqCst);
        table.pages.iter_mut().for_each(|page| page.protect(OPEN));
    });
}

/// Keeps pages open for the calling thread's system call, until [`unpin`].
pub fn pin(thread: &Thread, ranges: impl Iterator<Item = Range<usize>>) {
    let pins = &thread.watch.pins;
    for (index, range) in ranges.filter(|range| !range.is_empty()).enumerate() {
        // The last takes in all further ones.
        let (pin, is_new) = (&pins[index.min(pins.len() - 1)], index < pins.len());
        let known = if is_new { range.clone() } else { load_range(pin) };
        store_range(pin, known.start.min(range.start)..known.end.max(range.end));
    }
    if HAS_PAGES.load(SeqCst) {
        with_table(|table| {
            let is_pinned = |page: &&mut Page| pins.iter().any(|pin| page.is_in(&load_range(pin)));
            for page in table.pages.iter_mut().filter(is_pinned) {
                IS_PINNED_OPEN.store(true, SeqCst);
                page.protect(OPEN);
            }
        });
    }
}

pub fn unpin(thread: &Thread) {
    if thread.watch.pins[0][1].load(SeqCst) == 0 {
        return;
    }
    thread.watch.pins.iter().for_each(|pin| store_range(pin, 0..0));
    if IS_PINNED_OPEN.load(SeqCst) {
        with_table(Table::close);
    }
}

/// Makes these the watched pages of windows, with so many faults each. Returns whether all can be watched.
pub fn watch_windows(addresses: &[usize], faults: usize) -> bool {
    let watch = |table: &mut Table| {
        table.pages.iter_mut().for_each(|page| page.is_in_window = false);
        HAS_MISSED.store(false, SeqCst);
        let mut has_all = true;
        for &address in addresses {
            match table.find_or_add(address, &budget::WINDOWS) {
                Some(page) => (page.is_in_window, page.faults_left) = (true, faults),
                None => has_all = false,
            }
        }
        table.open_unused();
        has_all
    };
    with_table(watch) == Some(true)
}

/// Whether a page of [`watch_windows`] has been left open since.
pub fn has_missed_windows() -> bool {
    HAS_MISSED.load(SeqCst)
}

/// The watched pages of an origin or a result buffer. Dropping it ends the watch.
pub struct Buffer {
    pages: Vec<usize>,
    is_result: bool,
    /// Whether those are all that it has.
    pub is_whole: bool,
}

impl Buffer {
    /// Watches as much as the budget allows, which is more for what `is_new`.
    pub fn watch(bytes: Range<usize>, is_result: bool, is_new: bool) -> Self {
        let Some(allowance) = budget::BUFFERS.allowance(is_new) else {
            return Self { pages: Vec::new(), is_result, is_whole: false };
        };
        let all = bytes.start / PAGE..bytes.end.div_ceil(PAGE);
        let mut pages: Vec<_> = match all.len() {
            ..=MOST_PAGES_OF_BUFFER => all.clone().collect(),
            _ => (2..MOST_PAGES_OF_BUFFER)
                .map(|_| fastrand::usize(all.clone()))
                .chain([all.start, all.end - 1])
                .collect(),
        };
        let faults = allowance / pages.len();
        with_table(|table| {
            pages.retain(|number| {
                let Some(page) = table.find_or_add(number * PAGE, &budget::BUFFERS) else {
                    return false;
                };
                page.buffers[usize::from(is_result)] += 1;
                page.faults_left = page.faults_left.max(faults);
                true
            });
        });
        Self { is_whole: pages.len() == all.len(), pages, is_result }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.pages.is_empty() {
            return;
        }
        with_table(|table| {
            for number in &self.pages {
                if let Some(page) = table.find(number * PAGE) {
                    let count = &mut page.buffers[usize::from(self.is_result)];
                    *count = count.saturating_sub(1);
                }
            }
            table.open_unused();
        });
    }
}
