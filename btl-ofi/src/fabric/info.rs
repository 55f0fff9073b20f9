//! Asks libfabric what it has: `fi_getinfo` and its answers.

use std::{
    ffi::CString,
    fmt, iter,
    net::IpAddr,
    ptr::{self, NonNull},
    rc::Rc,
};

use libfabric_sys::{self as sys, Library, Version};

use super::text;
use crate::{MrMode, interface::Interface, quirks::WithoutHmem};

/// The newest interface whose structures are those of 1.17. From 1.18 on, EFA uses its NIC's RDMA.
const NEWEST_INTERFACE: Version = Version::new(1, 18);
/// The first with dma-buf. It adds fields to two structures, for which `wrapper.h` leaves room.
const DMA_BUF_INTERFACE: Version = Version::new(1, 20);

const CAPABILITIES: u64 = sys::FI_MSG
    | sys::FI_RMA
    | sys::FI_SEND
    | sys::FI_RECV
    | sys::FI_READ
    | sys::FI_WRITE
    | sys::FI_REMOTE_READ
    | sys::FI_REMOTE_WRITE;

const BASIC_MODES: i32 = sys::FI_MR_VIRT_ADDR | sys::FI_MR_ALLOCATED | sys::FI_MR_PROV_KEY;

const ATOMIC_ORDER: u64 = sys::FI_ORDER_ATOMIC_RAR
    | sys::FI_ORDER_ATOMIC_RAW
    | sys::FI_ORDER_ATOMIC_WAR
    | sys::FI_ORDER_ATOMIC_WAW;

/// Which atomics a provider must have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomics {
    /// It needs none.
    None,
    /// They may pass each other.
    Unordered,
    /// Those to one peer take effect in order.
    Ordered,
}

/// What a provider must be able to do.
#[derive(Clone, Copy, Debug)]
pub enum Demands {
    /// Only to exist on this host.
    Nothing,
    /// Reliable messages and RDMA, in modes that this transport obeys.
    Transport {
        /// How memory is to be registered.
        mr_mode: MrMode,
        /// Atomics as well.
        atomics: Atomics,
        /// No way of its own to the processes of this host.
        remote_only: bool,
        /// `FI_HMEM`: operands in device memory.
        hmem: bool,
    },
}

/// What a provider asks of registrations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Modes {
    /// `FI_MR_LOCAL`: local operands are registered too.
    pub local: bool,
    /// `FI_MR_VIRT_ADDR`: peers give virtual addresses, not offsets.
    pub virtual_addresses: bool,
    /// `FI_MR_PROV_KEY`: the provider chooses the keys.
    pub provider_keys: bool,
    /// `FI_MR_ENDPOINT`: a registration is bound to the endpoint and enabled.
    pub endpoint: bool,
    /// The bytes in a key: 1 to 8.
    pub key_size: usize,
}

impl fmt::Display for Modes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bits = [
            (self.local, "FI_MR_LOCAL"),
            (self.virtual_addresses, "FI_MR_VIRT_ADDR"),
            (self.provider_keys, "FI_MR_PROV_KEY"),
            (self.endpoint, "FI_MR_ENDPOINT"),
        ];
        bits.iter()
            .filter(|(is_set, _)| *is_set)
            .try_for_each(|(_, name)| write!(f, "{name}, "))?;
        write!(f, "{}-byte keys", self.key_size)
    }
}

/// A list that libfabric allocated.
struct List<'a> {
    library: &'a Library,
    head: *mut sys::fi_info,
}

impl<'a> List<'a> {
    /// An error counts as an empty answer: `FI_ENODATA` is the only one that well-formed hints get.
    fn query(
        library: &'a Library,
        newest: Version,
        flags: u64,
        hints: *const sys::fi_info,
    ) -> Self {
        let version = library.version.min(newest).0;
        let mut head = ptr::null_mut();
        // SAFETY: the hints are null or came from `fi_dupinfo`.
        let code = sys::on_our_behalf(|| unsafe {
            (library.getinfo)(version, ptr::null(), ptr::null(), flags, hints, &mut head)
        });
        Self { library, head: if code == 0 { head } else { ptr::null_mut() } }
    }

    fn entries(&self) -> impl Iterator<Item = *mut sys::fi_info> {
        let entry = |entry: *mut sys::fi_info| (!entry.is_null()).then_some(entry);
        // SAFETY: the entries live as long as the list.
        iter::successors(entry(self.head), move |&previous| entry(unsafe { (*previous).next }))
    }
}

impl Drop for List<'_> {
    fn drop(&mut self) {
        // SAFETY: the list is null or libfabric's, and nothing points into it any more.
        unsafe { (self.library.freeinfo)(self.head) };
    }
}

/// The names of the providers in the library, whether or not they have a device here.
pub fn providers(library: &Library) -> Vec<String> {
    let list = List::query(library, NEWEST_INTERFACE, sys::FI_PROV_ATTR_ONLY, ptr::null());
    // SAFETY: these entries have their fabric attributes filled in.
    list.entries().map(|entry| unsafe { text((*(*entry).fabric_attr).prov_name) }).collect()
}

/// One way to open an endpoint: a provider on an interface.
#[derive(Clone)]
pub struct Info {
    list: Rc<List<'static>>,
    pub(super) raw: *mut sys::fi_info,
}

/// Reads a field of an entry or of its attributes. It makes no reference, because the library's
/// structures may be shorter than those of the headers.
macro_rules! field {
    ($info:expr, $field:ident) => {
        // SAFETY: the entry lives as long as the `Info`.
        unsafe { (*$info.raw).$field }
    };
    ($info:expr, $attributes:ident.$field:ident) => {
        // SAFETY: the entry lives as long as the `Info`, and `fi_getinfo` fills in all attributes.
        unsafe { (*(*$info.raw).$attributes).$field }
    };
}

impl Info {
    /// All that meet the demands, of one provider or of any, in libfabric's order.
    pub fn query(library: &'static Library, provider: Option<&str>, demands: Demands) -> Vec<Self> {
        // SAFETY: a null argument asks for an empty entry.
        let hints = List { library, head: unsafe { (library.dupinfo)(ptr::null()) } };
        let (Ok(provider), false) = (provider.map(CString::new).transpose(), hints.head.is_null())
        else {
            return Vec::new();
        };
        // SAFETY: `fi_dupinfo` allocated all attributes, and `fi_freeinfo` frees the name.
        unsafe {
            let hints = hints.head;
            if let Some(provider) = provider {
                (*(*hints).fabric_attr).prov_name = libc::strdup(provider.as_ptr());
            }
            let domain = (*hints).domain_attr;
            match demands {
                Demands::Nothing => (*hints).mode = u64::MAX,
                Demands::Transport { mr_mode, atomics, remote_only, hmem } => {
                    (*hints).caps = CAPABILITIES
                        | if atomics == Atomics::None { 0 } else { sys::FI_ATOMIC }
                        | if remote_only { sys::FI_REMOTE_COMM } else { 0 };
                    if atomics == Atomics::Ordered {
                        (*(*hints).tx_attr).msg_order = ATOMIC_ORDER;
                        (*(*hints).rx_attr).msg_order = ATOMIC_ORDER;
                    }
                    (*hints).mode = sys::FI_CONTEXT | sys::FI_CONTEXT2 | sys::FI_ASYNC_IOV;
                    (*(*hints).ep_attr).type_ = sys::FI_EP_RDM;
                    (*domain).threading = sys::FI_THREAD_DOMAIN;
                    (*domain).resource_mgmt = sys::FI_RM_ENABLED;
                    sys::fi_set_manual_progress(domain);
                    (*domain).mr_mode = BASIC_MODES | sys::FI_MR_ENDPOINT | sys::FI_MR_LOCAL;
                    if hmem {
                        (*hints).caps |= sys::FI_HMEM;
                        (*domain).mr_mode |= sys::FI_MR_HMEM;
                    }
                    if mr_mode == MrMode::Basic {
                        (*domain).mr_mode = sys::FI_MR_LEGACY_BASIC;
                        (*hints).mode |= sys::FI_LEGACY_LOCAL_MR;
                    }
                }
            }
        }
        let newest = match demands {
            Demands::Transport { hmem: true, .. } => DMA_BUF_INTERFACE,
            _ => NEWEST_INTERFACE,
        };
        let list = Rc::new(List::query(library, newest, 0, hints.head));
        list.entries().map(|raw| Self { list: list.clone(), raw }).collect()
    }

    /// A copy, of which some `part` lacks `FI_HMEM`.
    pub(super) fn without_hmem(&self, part: WithoutHmem) -> Option<Self> {
        if part == WithoutHmem::Nothing || !self.has_hmem() {
            return Some(self.clone());
        }
        let library = self.library();
        // SAFETY: the entry is libfabric's, and its copy has all attributes too.
        unsafe {
            let raw = NonNull::new((library.dupinfo)(self.raw))?.as_ptr();
            (*(*raw).rx_attr).caps &= !sys::FI_HMEM;
            if part == WithoutHmem::Endpoint {
                (*raw).caps &= !sys::FI_HMEM;
                (*(*raw).tx_attr).caps &= !sys::FI_HMEM;
            }
            Some(Self { list: Rc::new(List { library, head: raw }), raw })
        }
    }

    /// The libfabric that it came from.
    pub fn library(&self) -> &'static Library {
        self.list.library
    }

    /// The provider with its layers, such as `verbs;ofi_rxm`.
    pub fn provider(&self) -> String {
        // SAFETY: the name is null or a string of the entry.
        unsafe { text((*(*self.raw).fabric_attr).prov_name) }
    }

    /// The interface that it is on.
    pub fn interface(&self) -> Interface {
        // SAFETY: the names are null or strings of the entry.
        let (name, network) = unsafe {
            (text((*(*self.raw).domain_attr).name), text((*(*self.raw).fabric_attr).name))
        };
        Interface { name, network, ip: self.ip(), pci: self.pci() }
    }

    fn ip(&self) -> Option<IpAddr> {
        let (address, len) = (field!(self, src_addr), field!(self, src_addrlen));
        match field!(self, addr_format) {
            sys::FI_SOCKADDR_IN if len >= size_of::<libc::sockaddr_in>() => {
                // SAFETY: the format and the length say what is there.
                let address = unsafe { address.cast::<libc::sockaddr_in>().read_unaligned() };
                Some(address.sin_addr.s_addr.to_ne_bytes().into())
            }
            sys::FI_SOCKADDR_IN6 if len >= size_of::<libc::sockaddr_in6>() => {
                // SAFETY: the format and the length say what is there.
                let address = unsafe { address.cast::<libc::sockaddr_in6>().read_unaligned() };
                Some(address.sin6_addr.s6_addr.into())
            }
            _ => None,
        }
    }

    fn pci(&self) -> Option<String> {
        // SAFETY: both pointers are null or belong to the entry; the bus type says what the union holds.
        let pci = unsafe {
            let bus = (*self.raw).nic.as_ref()?.bus_attr.as_ref()?;
            (bus.bus_type == sys::FI_BUS_PCI).then_some(bus.attr.pci)?
        };
        let sys::fi_pci_attr { domain_id, bus_id, device_id, function_id } = pci;
        Some(format!("{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}"))
    }

    /// What it asks of registrations.
    pub fn modes(&self) -> Modes {
        let mut bits = field!(self, domain_attr.mr_mode);
        if bits == sys::FI_MR_LEGACY_BASIC {
            // Registering local operands is always allowed, and makes this mode the same as a NIC's.
            bits = BASIC_MODES | sys::FI_MR_LOCAL;
        }
        let key_size = field!(self, domain_attr.mr_key_size);
        Modes {
            local: bits & sys::FI_MR_LOCAL != 0,
            virtual_addresses: bits & sys::FI_MR_VIRT_ADDR != 0,
            provider_keys: bits & sys::FI_MR_PROV_KEY != 0,
            endpoint: bits & sys::FI_MR_ENDPOINT != 0,
            key_size: if (1..8).contains(&key_size) { key_size } else { 8 },
        }
    }

    /// Whether it takes operands in device memory.
    pub fn has_hmem(&self) -> bool {
        field!(self, caps) & sys::FI_HMEM != 0
    }

    /// Whether its interface has dma-buf. An older provider would take the descriptor for an address.
    pub fn has_dma_buf(&self) -> bool {
        Version(field!(self, fabric_attr.api_version)) >= DMA_BUF_INTERFACE
    }

    /// Whether its addresses are C strings, and so differ in length.
    pub fn has_string_addresses(&self) -> bool {
        field!(self, addr_format) == sys::FI_ADDR_STR
    }

    /// The most bytes in one operation.
    pub fn max_operation(&self) -> usize {
        field!(self, ep_attr.max_msg_size)
    }

    /// Up to how many bytes a read stays behind the earlier writes to its peer.
    pub fn ordered_reads(&self) -> usize {
        let is_ordered = self.order() & (sys::FI_ORDER_RAW | sys::FI_ORDER_RMA_RAW) != 0;
        if is_ordered { field!(self, ep_attr.max_order_raw_size) } else { 0 }
    }

    /// Up to how many bytes atomics to one peer take effect in order.
    pub fn ordered_atomics(&self) -> usize {
        let size = (field!(self, ep_attr.max_order_raw_size))
            .min(field!(self, ep_attr.max_order_war_size))
            .min(field!(self, ep_attr.max_order_waw_size));
        if self.order() & ATOMIC_ORDER == ATOMIC_ORDER { size } else { 0 }
    }

    /// These bits order data only up to the `max_order_*_size`.
    fn order(&self) -> u64 {
        field!(self, tx_attr.msg_order) & field!(self, rx_attr.msg_order)
    }

    /// The most bytes that `fi_inject` takes.
    pub fn max_inject(&self) -> usize {
        field!(self, tx_attr.inject_size)
    }

    /// How many ranges a write or read may have at both ends.
    pub fn max_ranges(&self) -> usize {
        field!(self, tx_attr.iov_limit).min(field!(self, tx_attr.rma_iov_limit))
    }

    /// How many operations its transmit queue holds.
    pub fn transmit_depth(&self) -> usize {
        field!(self, tx_attr.size)
    }

    /// How many buffers its receive queue holds.
    pub fn receive_depth(&self) -> usize {
        field!(self, rx_attr.size)
    }
}
