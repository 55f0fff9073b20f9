//! Attaches and detaches the regions of a dynamic window.

use super::Origin;
use crate::{
    completion::FlushLevel,
    error::{Awaited, Result},
    memory::device::MemoryKind,
    peers::region_keys::RegionKeys,
    protocol::{dynamic::region_keys, state::WindowState},
    span::Span,
    worker::Locked,
};

impl Origin {
    pub(crate) fn attach(&self, memory: Span) -> Result<()> {
        let kind = MemoryKind::of(memory, self.device.as_deref())?;
        self.worker.with(|Locked { network, handler }| {
            let WindowState { regions, listed, device, .. } = &mut handler.windows[self.slot];
            if let Some(queue) = device
                .as_mut()
                .filter(|_| regions.is_dynamic() && !regions.has_attached_device_memory())
            {
                queue.expose_anew();
            }
            regions.attach(memory, kind)?;
            if let Some(listed) = listed
                && kind == MemoryKind::Host
                && !memory.is_empty()
            {
                let btl = &mut *network.interface(self.table.btls[0].interface).btl;
                // SAFETY: `detach` removes it, and so does the window's end.
                unsafe { listed.add(btl, memory) };
            }
            Ok(())
        })?;
        if kind == MemoryKind::Device { self.register_attached(memory) } else { Ok(()) }
    }

    /// Host memory is registered when an origin asks for its key, but then nobody may call the device's driver.
    fn register_attached(&self, memory: Span) -> Result<()> {
        // SAFETY: `detach` deregisters it, and so does the window's end.
        let registration = self.device_registrar().and_then(|nic| unsafe { nic.window(memory) });
        let (Some(registration), interface) = (registration, self.table.fabric_interface()) else {
            return Ok(());
        };
        self.worker.with(|locked| {
            let keys = &mut locked.handler.windows[self.slot].region_keys;
            let exported = &mut keys.get_or_insert_with(|| RegionKeys::new(interface)).exported;
            exported.entry(memory.addresses().start).or_default().registration = Some(registration);
            Ok(())
        })
    }

    pub(crate) fn detach(&self, start: usize) -> Result<()> {
        let mut revoking = Vec::new();
        self.worker.with(|Locked { network, handler }| {
            let WindowState { regions, region_keys, listed, .. } = &mut handler.windows[self.slot];
            regions.detach(start)?;
            // An empty region may have gone, and left one with the same start.
            if regions.check(start as u64, 0, 1).is_ok() {
                return Ok(());
            }
            if let Some(listed) = listed {
                listed.remove(
                    &mut *network.interface(self.table.btls[0].interface).btl,
                    start as u64,
                );
            }
            let holders = region_keys.as_mut().map(|keys| {
                keys.withdraw(&mut *network.interface(keys.interface).btl, start as u64)
            });
            holders.into_iter().flatten().try_for_each(|(slot, flag)| {
                let mut context = handler.context(network, slot);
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
