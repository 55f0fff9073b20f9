//! Finds the NIC's key for a buffer in device memory.

use super::{Mode, Origin};
use crate::{
    btl::DeviceKey,
    device_rdma::DeviceRegistrar,
    operation::{Action, Checked, Operation},
    peers::RegisteredDeviceMemory,
    protocol::target::Dispatcher,
};

impl Origin {
    pub(super) fn device_registrar(&self) -> Option<DeviceRegistrar<'_, Dispatcher>> {
        let (worker, interface) = (&**self.worker, self.table.fabric_interface());
        let (device, warnings) = (self.device.as_deref()?, &*self.warnings);
        Some(DeviceRegistrar { worker, interface, device, warnings })
    }

    /// For a contiguous put or get. A caller that says where its buffer is may not wait for the device, and
    /// so can have only the window's own registration.
    pub(super) fn device_key(&self, checked: &Checked<'_>, mode: Mode) -> Option<DeviceKey> {
        let Operation { action, origin, result, len, .. } = checked.operation;
        let buffer = (if action == Action::Put { origin } else { result }).run(len)?;
        let registrar = self.device_registrar()?;
        match self.table.registered_device_memory {
            Some(RegisteredDeviceMemory { memory, id, resets })
                if memory.contains(buffer) && resets == registrar.device.resets() =>
            {
                Some(DeviceKey { id, hold: None })
            }
            _ if mode.on_device.is_some() => None,
            _ => registrar.buffer(buffer),
        }
    }
}
