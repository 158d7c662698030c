//! Finds the model files that a batch's output must not overwrite.

use warmset_batch::Source;
use warmset_core::{ModelUri, Work};
use warmset_hub::Part;
use warmset_storage::{CancelToken, Location, Storage};

pub fn at(part: Part, location: Location) -> Source {
    let role = part.role();
    Source { role, location }
}

/// `None` for what is on the hub. Likewise for a URI that cannot be used, since loading it reports
/// that.
pub fn of_uri(
    part: Part,
    uri: &ModelUri,
    storage: &Storage,
    cancel: &CancelToken,
) -> Option<Source> {
    let ModelUri::Stored(uri) = uri else {
        return None;
    };
    Some(at(part, storage.locate(uri, cancel).ok()?))
}

pub fn of_work(work: &Work, storage: &Storage, cancel: &CancelToken) -> Vec<Source> {
    let parts = [
        (Part::Model, Some(&work.model)),
        (Part::Adapter, work.adapter.as_ref()),
        (Part::Blend, work.blend.as_ref().map(|blend| &blend.uri)),
    ];
    let source = |(part, uri): (_, Option<_>)| of_uri(part, uri?, storage, cancel);
    parts.into_iter().filter_map(source).collect()
}
