//! Names, owners and ages of objects.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Resource;
use sha2::{Digest, Sha256};

/// A namespace and a name. A cluster-scoped object's namespace is empty.
pub type Id<'a> = (&'a str, &'a str);

pub fn id(object: &impl Resource) -> Id<'_> {
    let meta = object.meta();
    let namespace = meta.namespace.as_deref().unwrap_or_default();
    (namespace, meta.name.as_deref().unwrap_or_default())
}

/// A stable digest that is short enough for a name.
pub fn digest(text: &str) -> String {
    let hash = Sha256::digest(text);
    let leading = (hash.iter().take(6)).fold(0_u64, |sum, &byte| sum << 8 | u64::from(byte));
    format!("{leading:012x}")
}

pub fn controlled_by(owner: &impl Resource<DynamicType = ()>) -> Vec<OwnerReference> {
    let reference = owner.owner_ref(&()).map(|reference| OwnerReference {
        controller: Some(true),
        ..reference
    });
    reference.into_iter().collect()
}

pub fn controller_uid(object: &impl Resource) -> Option<&str> {
    let mut owners = object.meta().owner_references.iter().flatten();
    let controller = owners.find(|owner| owner.controller == Some(true))?;
    Some(&controller.uid)
}

pub fn uid(object: &impl Resource) -> &str {
    object.meta().uid.as_deref().unwrap_or_default()
}

pub fn created(object: &impl Resource) -> Timestamp {
    let time = object.meta().creation_timestamp.as_ref();
    time.map_or(Timestamp::UNIX_EPOCH, |time| time.0)
}

/// The time as the planner counts it.
pub fn since_epoch(time: Timestamp) -> warmset_placement::Time {
    time.as_duration().try_into().unwrap_or_default()
}
