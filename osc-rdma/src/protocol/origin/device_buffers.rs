//! Finds the NIC's key for a buffer in device memory.

use super::Origin;
use crate::{
    btl::DeviceKey,
    device_rdma::{DeviceRegistrar, HeldBuffer},
    operation::{Action, Operation},
    peers::RegisteredDeviceMemory,
    protocol::target::Dispatcher,
    span::Span,
};

impl Origin {
    pub(super) fn device_registrar(&self) -> Option<DeviceRegistrar<'_, Dispatcher>> {
        let (worker, interface) = (&**self.worker, self.table.fabric_interface());
        let (device, warnings) = (self.device.as_deref()?, &*self.warnings);
        Some(DeviceRegistrar { worker, interface, device, warnings })
    }

    /// For a contiguous put or get. A caller that may not wait for the device registers nothing.
    pub(super) fn device_key(&self, operation: Operation<'_>, may_wait: bool) -> Option<DeviceKey> {
        let (buffer, registrar) = (buffer_of(operation)?, self.device_registrar()?);
        match self.table.registered_device_memory {
            Some(RegisteredDeviceMemory { memory, id, resets })
                if memory.contains(buffer) && resets == registrar.device.resets() =>
            {
                Some(DeviceKey { id, hold: None })
            }
            _ if may_wait => registrar.buffer(buffer),
            _ => self.held_buffers.find(buffer),
        }
    }

    pub(crate) fn hold_buffer(&self, rank: usize, operation: Operation<'_>) -> Option<HeldBuffer> {
        self.table.kind(self.table.peer(rank)).rdma.filter(|rdma| rdma.takes_device_buffers)?;
        Some(self.held_buffers.insert(buffer_of(operation)?, self.device_key(operation, true)?))
    }
}

fn buffer_of(Operation { action, origin, result, len, .. }: Operation<'_>) -> Option<Span> {
    (if action == Action::Put { origin } else { result }).run(len)
}
