//! Attaches and detaches the regions of a dynamic window.

use super::Origin;
use crate::{
    btl::Reach,
    error::{Awaited, Result},
    memory::device::MemoryKind,
    protocol::{
        dynamic::region_keys,
        state::{FlushLevel, WindowState},
    },
    span::Span,
    worker::Locked,
};

impl Origin {
    pub(crate) fn attach(&self, memory: Span) -> Result<()> {
        let kind = MemoryKind::of(memory, self.device.as_deref())?;
        self.worker.with(|Locked { network, handler }| {
            let WindowState { regions, control, listed_keys, device, .. } =
                &mut handler.windows[self.key];
            if let Some(queue) = device
                .as_mut()
                .filter(|_| regions.is_dynamic() && !regions.has_attached_device_memory())
            {
                queue.expose_anew();
            }
            regions.attach(memory, kind)?;
            let host = self.table.keys[0];
            if let (Some(mapped), Some(directories)) = (&self.mapped_regions, control.directories())
                && (kind, host.reach) == (MemoryKind::Host, Reach::Host)
                && !memory.is_empty()
                && !mapped.offer(*control, memory)
            {
                let btl = &mut *network.interface(host.interface).btl;
                // SAFETY: `detach` withdraws it, and so does the window's end.
                unsafe { listed_keys.offer(btl, directories, memory) };
            }
            Ok(())
        })
    }

    pub(crate) fn detach(&self, start: usize) -> Result<()> {
        let mut revoking = Vec::new();
        self.worker.with(|Locked { network, handler }| {
            let WindowState { regions, control, region_keys, listed_keys, .. } =
                &mut handler.windows[self.key];
            regions.detach(start)?;
            // An empty region may have gone, and left one with the same start.
            if regions.check(start as u64, 0, 1).is_ok() {
                return Ok(());
            }
            if let Some(directories) = control.directories() {
                self.mapped_regions.iter().for_each(|mapped| mapped.withdraw(directories, start));
                let btl = &mut *network.interface(self.table.keys[0].interface).btl;
                listed_keys.withdraw(btl, directories, start as u64);
            }
            let holders = region_keys.as_mut().map(|keys| {
                keys.withdraw(&mut *network.interface(keys.interface).btl, start as u64)
            });
            holders.into_iter().flatten().try_for_each(|(key, flag)| {
                let mut context = handler.context(network, key);
                region_keys::revoke(&mut context, flag)?;
                let revoked = context.peer.outstanding.counters(FlushLevel::Ordered);
                revoking.push((context.peer.rank, revoked));
                Ok(())
            })
        })?;
        revoking.into_iter().try_for_each(|(rank, revoked)| {
            self.wait_on(rank, Awaited::Completion(rank), |context| {
                Ok(context.peer.outstanding.has_reached(revoked))
            })
        })
    }
}
