//! Notified access: an operation, and then a count at its target.

use bytemuck::Pod;

use super::{Epoch, Passive, Request, Target, issue::Form, request};
use crate::{
    Result, Selection, Sink, Source,
    flavor::Flavor,
    op::{FetchOperation, Operation},
    window::Counter,
};

impl<'env, T: Pod, F: Flavor> Epoch<'env, T, Passive, F> {
    /// [`put`](Self::put), which then adds one to `counter` at the target. The count never shows before
    /// the data, and it arrives without a flush.
    ///
    /// The window needs [`counters`](crate::WindowBuilder::counters). On this project's engine it is one message
    /// with no round trip. Other MPIs get a put, a flush, an accumulate and a flush.
    ///
    /// ```
    /// # use rsrdma::*;
    /// # fn demo(builder: WindowBuilder) -> Result<()> {
    /// let mut window = builder.counters(1).allocate::<u8>(5)?;
    /// let rank = window.rank();
    /// window.lock_all(|epoch| match rank {
    ///     0 => epoch.put_notify(b"hello", 1, 0, 0),
    ///     1 => {
    ///         epoch.wait_notifications(0, 1)?;
    ///         Ok(assert_eq!(epoch.part(1)?[4].get(), b'o'))
    ///     }
    ///     _ => Ok(()),
    /// })
    /// # }
    /// ```
    #[inline]
    pub fn put_notify(
        &self,
        origin: impl Source<T> + 'env,
        target: impl Target<F>,
        at: impl Selection<T>,
        counter: usize,
    ) -> Result<()> {
        // SAFETY: the buffer is borrowed for `'env`.
        unsafe { self.issue_put(&origin, target, at, self.notifying(counter)?) }
    }

    /// [`get`](Self::get), which adds one to `counter` at the target once its elements have been read.
    #[inline]
    pub fn get_notify(
        &self,
        mut result: impl Sink<T> + 'env,
        target: impl Target<F>,
        at: impl Selection<T>,
        counter: usize,
    ) -> Result<()> {
        // SAFETY: the buffer is borrowed for `'env`.
        unsafe { self.issue_get(&mut result, target, at, self.notifying(counter)?) }
    }

    /// [`accumulate`](Self::accumulate), which then adds one to `counter` as
    /// [`put_notify`](Self::put_notify) does.
    ///
    /// ```
    /// # use rsrdma::*;
    /// # fn demo(window: &mut Window<f64>, mine: &[f64]) -> Result<()> {
    /// // A reduction for which only rank 0 waits.
    /// let (rank, size) = (window.rank(), window.size());
    /// window.lock_all(|epoch| {
    ///     epoch.accumulate_notify(mine, 0, 0, op::Sum, 0)?;
    ///     epoch.wait_notifications(0, if rank == 0 { size as u64 } else { 0 })
    /// })?;
    /// # Ok(()) }
    /// ```
    #[inline]
    pub fn accumulate_notify(
        &self,
        origin: impl Source<T> + 'env,
        target: impl Target<F>,
        at: impl Selection<T>,
        op: impl Operation<T>,
        counter: usize,
    ) -> Result<()> {
        // SAFETY: the buffer is borrowed for `'env`.
        unsafe { self.issue_accumulate(&origin, target, at, op, self.notifying(counter)?) }
    }

    /// [`get_accumulate`](Self::get_accumulate), which then adds one to `counter` at the target.
    #[inline]
    pub fn get_accumulate_notify(
        &self,
        origin: impl Source<T> + 'env,
        mut result: impl Sink<T> + 'env,
        target: impl Target<F>,
        at: impl Selection<T>,
        op: impl FetchOperation<T>,
        counter: usize,
    ) -> Result<()> {
        let form = self.notifying(counter)?;
        // SAFETY: the buffers are borrowed for `'env`.
        unsafe { self.issue_get_accumulate(&origin, &mut result, target, at, op, form) }
    }

    /// [`rput`](Self::rput) with a notification, as in [`put_notify`](Self::put_notify).
    #[inline]
    pub fn rput_notify<B: Source<T> + 'env>(
        &self,
        origin: B,
        target: impl Target<F>,
        at: impl Selection<T>,
        counter: usize,
    ) -> Result<Request<'_, B>> {
        // SAFETY: what it is given is borrowed for `'env`, or until the request is complete.
        request::start(origin, Some(self.counter(counter)?), |origin, form| unsafe {
            self.issue_put(origin, target, at, form)
        })
    }

    /// [`rget`](Self::rget) with a notification, as in [`get_notify`](Self::get_notify).
    #[inline]
    pub fn rget_notify<B: Sink<T> + 'env>(
        &self,
        result: B,
        target: impl Target<F>,
        at: impl Selection<T>,
        counter: usize,
    ) -> Result<Request<'_, B>> {
        // SAFETY: what it is given is borrowed for `'env`, or until the request is complete.
        request::start(result, Some(self.counter(counter)?), |result, form| unsafe {
            self.issue_get(result, target, at, form)
        })
    }

    /// [`raccumulate`](Self::raccumulate) with a notification, as in [`accumulate_notify`](Self::accumulate_notify).
    #[inline]
    pub fn raccumulate_notify<B: Source<T> + 'env>(
        &self,
        origin: B,
        target: impl Target<F>,
        at: impl Selection<T>,
        op: impl Operation<T>,
        counter: usize,
    ) -> Result<Request<'_, B>> {
        // SAFETY: what it is given is borrowed for `'env`, or until the request is complete.
        request::start(origin, Some(self.counter(counter)?), |origin, form| unsafe {
            self.issue_accumulate(origin, target, at, op, form)
        })
    }

    /// [`rget_accumulate`](Self::rget_accumulate) with a notification, as in [`get_accumulate_notify`](Self::get_accumulate_notify).
    #[inline]
    pub fn rget_accumulate_notify<A: Source<T> + 'env, B: Sink<T> + 'env>(
        &self,
        origin: A,
        result: B,
        target: impl Target<F>,
        at: impl Selection<T>,
        op: impl FetchOperation<T>,
        counter: usize,
    ) -> Result<Request<'_, (A, B)>> {
        // SAFETY: what it is given is borrowed for `'env`, or until the request is complete.
        request::start(
            (origin, result),
            Some(self.counter(counter)?),
            |(origin, result), form| unsafe {
                self.issue_get_accumulate(origin, result, target, at, op, form)
            },
        )
    }

    /// The value of this rank's `counter`. It starts at 0, and keeps its value from one epoch to the next.
    ///
    /// The data of the operations that it counts can be read at once, with no [`sync`](Self::sync).
    #[inline]
    pub fn notifications(&self, counter: usize) -> Result<u64> {
        self.counter(counter)?.read()
    }

    /// Returns [`notifications`](Self::notifications), and zeroes the counter. None that arrives meanwhile is lost.
    pub fn reset_notifications(&self, counter: usize) -> Result<u64> {
        self.counter(counter)?.reset()
    }

    /// Waits until [`notifications`](Self::notifications) is `at_least`, and returns it.
    #[inline]
    pub fn wait_notifications(&self, counter: usize, at_least: u64) -> Result<u64> {
        self.counter(counter)?.wait(at_least)
    }

    /// A request that is complete once a wait or test finds [`notifications`](Self::notifications) to be `at_least`.
    pub fn notify_threshold(&self, counter: usize, at_least: u64) -> Result<Request<'_, ()>> {
        Ok(request::threshold(self.counter(counter)?, at_least))
    }

    #[inline(always)]
    fn counter(&self, index: usize) -> Result<Counter<'_>> {
        self.window.counters.get(&self.window.handle, index)
    }

    #[inline(always)]
    fn notifying(&self, counter: usize) -> Result<Form<'_>> {
        Ok(Form { request: None, counter: Some(self.counter(counter)?) })
    }
}
