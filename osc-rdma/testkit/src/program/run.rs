//! Runs one rank's part of a program on its engine.

use fastrand::Rng;
use osc_rdma::{
    Call, CallOptions, Error, Hints, IndexedCall, Indices, RequestId, RowOperation, Target,
    btl::Posted, layout::Buffer, memory::Span,
};

use super::{Access, Epoch, Local, Program, Step, Style, Verb};
use crate::{Flavor, Rank, TestWindow};

/// An access that is not known to be locally complete, and its buffers.
struct Open<'a> {
    access: &'a Access,
    origin: Span,
    result: Span,
}

struct Runner<'a> {
    program: &'a Program,
    rank: &'a Rank,
    window: TestWindow<'a>,
    /// Decides which buffers are in device memory.
    rng: Rng,
    epoch: usize,
    open: Vec<Open<'a>>,
}

impl Program {
    /// Runs this rank's part. If it has a device, its window and each of its buffers may be there.
    ///
    /// # Panics
    /// If a result or a window differs from the model's.
    pub fn run(&self, rank: &Rank) -> Result<(), Error> {
        let (unit, memory) = &self.windows[rank.index];
        let hints = Hints { single_intrinsic: self.single_intrinsic, ..Hints::default() };
        let mut rng = Rng::with_seed(self.seed.rotate_left(8) ^ rank.index as u64);
        let flavor = match (self.flavor, rank.device.is_some() && rng.u8(..4) > 0) {
            (Flavor::Private | Flavor::Shareable, true) => Flavor::Device,
            (Flavor::Dynamic, true) => Flavor::DynamicDevice,
            (flavor, _) => flavor,
        };
        let window = rank.world().window(flavor, memory.len(), *unit, hints)?;
        // SAFETY: the window's own memory, before any epoch.
        unsafe { window.span().start().copy_from(memory.as_ptr(), memory.len()) };
        let mut runner = Runner { program: self, rank, window, rng, epoch: 0, open: Vec::new() };
        let mut is_fenced = false;
        for epoch in &self.epochs {
            runner
                .run(epoch, is_fenced)
                .unwrap_or_else(|error| panic!("{}: {error}", runner.place()));
            is_fenced = matches!(epoch.style, Style::Fence { continued: true });
            runner.epoch += 1;
        }
        runner.window.free()
    }
}

impl<'a> Runner<'a> {
    fn place(&self) -> String {
        let (Program { seed, flavor, epochs, .. }, epoch) = (self.program, self.epoch);
        format!(
            "RSRDMA_TEST_SEED={seed}, {flavor:?} window, epoch {epoch} ({:?})",
            epochs[epoch].style
        )
    }

    fn run(&mut self, epoch: &'a Epoch, is_fenced: bool) -> Result<(), Error> {
        let me = self.rank.index;
        match &epoch.style {
            Style::Fence { .. } if is_fenced => {}
            Style::Fence { .. } => self.window.active().fence(false)?,
            Style::PostStart(groups) => {
                let origins: Vec<_> =
                    (0..groups.len()).filter(|&origin| groups[origin].contains(&me)).collect();
                self.window.active().post(&origins, false)?;
                self.window.active().start(&groups[me], false)?;
            }
            Style::Passive => self.rank.barrier(),
        }
        epoch.steps[me].iter().try_for_each(|step| self.take(step))?;
        match epoch.style {
            Style::Fence { continued } => {
                self.window.active().fence(!continued)?;
                self.completed(None);
                if continued {
                    return Ok(());
                }
            }
            Style::PostStart(_) => {
                self.window.active().complete()?;
                self.completed(None);
                self.window.active().wait()?;
            }
            Style::Passive => self.rank.barrier(),
        }
        self.compare(self.window.span(), &epoch.outcome[me], "the window");
        Ok(())
    }

    fn take(&mut self, step: &'a Step) -> Result<(), Error> {
        let window = &self.window;
        let (outcome, target) = match *step {
            Step::Access(ref access) => return self.start(access),
            Step::Indexed(ref rows) => return self.start_indexed(rows),
            Step::Wait => return self.wait(),
            Step::Lock(None) => return window.passive().lock_all(false),
            Step::Lock(Some((target, kind))) => return window.passive().lock(target, kind, false),
            Step::Unlock(to) => (
                to.map_or_else(|| window.passive().unlock_all(), |to| window.passive().unlock(to)),
                to,
            ),
            Step::Flush(to) => (to.map_or_else(|| window.flush_all(), |to| window.flush(to)), to),
            Step::FlushLocal(to) => {
                (to.map_or_else(|| window.flush_local_all(), |to| window.flush_local(to)), to)
            }
        };
        outcome.map(|()| self.completed(target))
    }

    fn start(&mut self, access: &'a Access) -> Result<(), Error> {
        let [origin, compare, result] =
            [&access.origin.memory, &access.compare, &access.result.memory]
                .map(|bytes| self.lend(bytes));
        let open = Open { access, origin, result };
        let buffer = |span: Span, Local { datatype, .. }: &'a Local| Buffer {
            base: span.start().wrapping_add(datatype.base),
            count: datatype.count,
            layout: &datatype.layout,
        };
        let (origin, result) =
            (buffer(open.origin, &access.origin), buffer(open.result, &access.result));
        // What the displacement unit cannot express goes into a datatype that dies with this call.
        let (displacement, rest) = self.window.displacement(access.rank, access.offset);
        let shifted =
            (rest > 0).then(|| access.target.layout.shifted(rest as isize)).transpose()?;
        let layout = shifted.as_ref().unwrap_or(&access.target.layout);
        let target = Target { rank: access.rank, displacement, count: access.target.count, layout };
        let (window, compare) = (&self.window, compare.start());
        self.open.push(open);
        let is_like = |local: &Local| {
            let (ours, theirs) = (&local.datatype, target.layout.footprint(target.count));
            ours.layout.element() == target.layout.element()
                && ours.layout.footprint(ours.count) == theirs
        };
        let (like_origin, like_result) = (is_like(&access.origin), is_like(&access.result));
        let (call, is_usual) = match access.verb {
            Verb::Put => (Call::Put { origin }, like_origin),
            Verb::Get => (Call::Get { result }, like_result),
            Verb::Accumulate(op) => (Call::Accumulate { origin, op }, like_origin),
            Verb::GetAccumulate(op) => {
                (Call::GetAccumulate { origin, result, op }, like_origin && like_result)
            }
            Verb::CompareSwap => {
                (Call::CompareSwap { origin: origin.base, compare, result: result.base }, true)
            }
        };
        // Every other access is a request's, so that the two kinds meet in a peer's queue.
        let is_request = self.open.len().is_multiple_of(2);
        // SAFETY: the buffers live as long as the job, and hold their datatypes. `try_issue` takes only
        // contiguous ones, for which equal footprints are as good as equal datatypes.
        unsafe {
            let tried = is_usual.then(|| window.try_issue(call, target, is_request)).flatten();
            tried.map(|issued| issued.map_err(|error| *error)).unwrap_or_else(|| {
                window.issue(call, target, CallOptions { is_request, ..CallOptions::default() })
            })
        }
    }

    fn lend(&mut self, bytes: &[u8]) -> Span {
        self.rank.lend(bytes, self.rank.device.is_some() && self.rng.bool())
    }

    fn start_indexed(&mut self, rows: &'a [Access]) -> Result<(), Error> {
        let Access { verb, target: row, .. } = &rows[0];
        let stride = row.span();
        let [origin, result] =
            [|row: &'a Access| &row.origin, |row: &'a Access| &row.result].map(|local| {
                self.lend(&Vec::from_iter(rows.iter().flat_map(|row| local(row).memory.clone())))
            });
        let indices = self.indices(rows);
        let layout =
            row.layout.array(row.count)?.shifted(row.base as isize)?.resized(stride as isize);
        let operation = match *verb {
            Verb::Put => RowOperation::Put,
            Verb::Get => RowOperation::Get,
            Verb::Accumulate(op) => RowOperation::Accumulate(op),
            Verb::GetAccumulate(op) => RowOperation::FetchAndOp(op),
            Verb::CompareSwap => unreachable!("no indexed call compares"),
        };
        self.open.extend(rows.iter().enumerate().map(|(position, access)| {
            let [origin, result] =
                [origin, result].map(|all| all.slice(position * stride, stride).unwrap());
            Open { access, origin, result }
        }));
        let (origin, result, count, mut observed) = (origin.start(), result.start(), rows.len(), 0);
        let call = IndexedCall {
            operation,
            origin,
            result,
            count,
            indices,
            width: 1,
            layout: &layout,
            on_device: None,
        };
        // SAFETY: the arrays live as long as the job, and have an entry for each row.
        unsafe { self.window.issue_indexed(call, &mut |_, rows, _| observed += rows) }?;
        assert_eq!(observed, count, "{}", self.place());
        Ok(())
    }

    /// Any of the ways to name these rows.
    fn indices(&mut self, rows: &[Access]) -> Indices {
        let (base, stride) = (rows[0].target.base, rows[0].target.span());
        let displaced = Vec::from_iter(
            rows.iter().map(|row| self.window.displacement(row.rank, row.offset - base)),
        );
        if displaced.iter().all(|&(_, rest)| rest == 0) && self.rng.bool() {
            let ranks = Vec::from_iter(rows.iter().flat_map(|row| (row.rank as i32).to_ne_bytes()));
            let displacements =
                Vec::from_iter(displaced.iter().flat_map(|(at, _)| at.to_ne_bytes()));
            let [ranks, displacements] =
                [ranks, displacements].map(|bytes| self.lend(&bytes).start());
            return Indices::Displaced { ranks: ranks.cast(), displacements: displacements.cast() };
        }
        let windows = &self.program.windows;
        let before = |rank| {
            windows[..rank].iter().map(|(_, memory)| memory.len() / stride).sum::<usize>() as i64
        };
        let (are_narrow, may_count_back, mut bytes) =
            (self.rng.bool(), self.rng.bool(), Vec::new());
        for row in rows {
            let back = if may_count_back && self.rng.bool() { before(windows.len()) } else { 0 };
            let index = before(row.rank) + ((row.offset - base) / stride) as i64 - back;
            bytes.extend(&index.to_le_bytes()[..if are_narrow { 4 } else { 8 }]);
        }
        Indices::Global { indices: self.lend(&bytes).start(), are_narrow, may_count_back }
    }

    fn wait(&mut self) -> Result<(), Error> {
        let open = self.open.pop().expect("a wait follows an access");
        let request = RequestId(open.origin.start().addr() as u64);
        if self.window.watch(open.access.rank, Some(request))? == Posted::Pending {
            let mut finished = None;
            self.rank.poll_until(|| {
                finished = self.rank.engine.finished_request();
                finished.is_some()
            });
            let (named, outcome) = finished.expect("the wait is over");
            assert_eq!(named, request, "{}", self.place());
            outcome?;
        }
        self.take_back(open);
        Ok(())
    }

    /// The accesses to `target`, or all, are locally complete.
    fn completed(&mut self, target: Option<usize>) {
        let is_complete = |open: &mut Open| target.is_none_or(|target| target == open.access.rank);
        let complete: Vec<_> = self.open.extract_if(.., is_complete).collect();
        complete.into_iter().for_each(|open| self.take_back(open));
    }

    fn take_back(&self, Open { access, origin, result }: Open) {
        let Access { verb, rank, offset, target, .. } = access;
        let [origin, result] = [origin, result].map(|span| self.rank.view(span));
        let what = format!(
            "{verb:?} of {} {:?} at {offset} of rank {rank}",
            target.slots.len(),
            target.element
        );
        self.compare(result, &access.expected, &format!("the result of {what}"));
        self.compare(origin, &access.origin.memory, &format!("the origin of {what}"));
        // SAFETY: the buffer is the program's again.
        unsafe { origin.start().write_bytes(0xde, origin.len()) };
    }

    fn compare(&self, span: Span, expected: &[u8], what: &str) {
        if expected.is_empty() {
            return;
        }
        // SAFETY: nothing may be writing the memory now. If something is, that is what this test is for.
        let found = unsafe { std::slice::from_raw_parts(span.start(), span.len()) };
        if found != expected {
            let first = found.iter().zip(expected).position(|(found, expected)| found != expected);
            panic!("{}: {what} differs from the model at byte {first:?}", self.place());
        }
    }
}
