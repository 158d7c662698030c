//! Receives the driver's error events.
//!
//! The driver keeps no event from before a GPU was registered. If XIDs arrive faster than they are
//! read, it reports the last one's number for all of them.

use std::thread;
use std::time::Duration;

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet, Nvml};

/// What NVML gives as the number of an XID that it does not know.
const UNKNOWN_XID: u64 = 999;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Xid(u64),
    UncorrectableEcc,
}

pub struct Listener<'nvml> {
    /// `None` if no GPU is registered.
    set: Option<EventSet<'nvml>>,
    registered: Vec<(String, Device<'nvml>)>,
    /// The GPUs that could not be registered, and why.
    pub refused: Vec<(String, NvmlError)>,
}

impl<'nvml> Listener<'nvml> {
    /// Registers each GPU that it can. A GPU that does not support events is still healthy.
    pub fn new(nvml: &'nvml Nvml, uuids: &[String]) -> Self {
        let mut listener = Self {
            set: None,
            registered: Vec::new(),
            refused: Vec::new(),
        };
        let mut wanted = uuids.to_vec();
        // A failed registration takes the whole set with it, so the others are registered again.
        while let Err((position, cause)) = listener.register(nvml, &wanted) {
            listener.refused.push((wanted.remove(position), cause));
        }
        listener
    }

    fn register(&mut self, nvml: &'nvml Nvml, uuids: &[String]) -> Result<(), (usize, NvmlError)> {
        self.registered.clear();
        uuids.iter().enumerate().try_for_each(|(position, uuid)| {
            let set = self.set.take();
            let (set, device) = add(nvml, set, uuid).map_err(|cause| (position, cause))?;
            self.set = Some(set);
            self.registered.push((uuid.clone(), device));
            Ok(())
        })
    }

    /// Whether registering again might reach more GPUs.
    pub fn is_incomplete(&self) -> bool {
        (self.refused.iter()).any(|(_, cause)| !matches!(cause, NvmlError::NotSupported))
    }

    /// Waits for at most `timeout`, and returns any event with its GPU's UUID. After an error, as
    /// when a GPU is lost, make a new listener.
    pub fn wait(&self, timeout: Duration) -> Result<Option<(&str, Event)>, NvmlError> {
        let Some(set) = &self.set else {
            thread::sleep(timeout);
            return Ok(None);
        };
        let milliseconds = u32::try_from(timeout.as_micros().div_ceil(1000)).unwrap_or(u32::MAX);
        let data = match set.wait(milliseconds) {
            Err(NvmlError::Timeout) => return Ok(None),
            data => data?,
        };
        let event = match data.event_data {
            Some(XidError::Value(xid)) => Event::Xid(xid),
            Some(XidError::Unknown) => Event::Xid(UNKNOWN_XID),
            None if data.event_type.contains(EventTypes::DOUBLE_BIT_ECC_ERROR) => {
                Event::UncorrectableEcc
            }
            None => return Ok(None),
        };
        let source = (self.registered.iter()).find(|(_, device)| is_same(device, &data.device));
        Ok(source.map(|(uuid, _)| (uuid.as_str(), event)))
    }
}

fn add<'nvml>(
    nvml: &'nvml Nvml,
    set: Option<EventSet<'nvml>>,
    uuid: &str,
) -> Result<(EventSet<'nvml>, Device<'nvml>), NvmlError> {
    let device = nvml.device_by_uuid(uuid)?;
    // Asking for a type that the GPU lacks, as ECC on a consumer card, would fail them all.
    let wanted = EventTypes::CRITICAL_XID_ERROR | EventTypes::DOUBLE_BIT_ECC_ERROR;
    let types = device.supported_event_types()? & wanted;
    if types.is_empty() {
        return Err(NvmlError::NotSupported);
    }
    let set = set.map_or_else(|| nvml.create_event_set(), Ok)?;
    let set = (device.register_events(types, set)).map_err(|refusal| refusal.error)?;
    Ok((set, device))
}

/// A GPU that has just failed may be unable to report its UUID.
#[expect(unsafe_code, reason = "the wrapper has no safe way to compare devices")]
fn is_same(one: &Device, other: &Device) -> bool {
    // SAFETY: the handles are only compared.
    unsafe { one.handle() == other.handle() }
}
