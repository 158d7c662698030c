//! Reads the namespaces' limits from the settings.

use std::collections::BTreeMap;

use serde::Deserialize;
use warmset_core::Priority;
use warmset_placement::{Limits, Teams};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    default: Option<WrittenLimits>,
    namespaces: Option<BTreeMap<String, Option<WrittenLimits>>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct WrittenLimits {
    max_priority: Option<Priority>,
    max_gpus: Option<usize>,
}

/// A limit that a namespace leaves out comes from the default entry.
pub fn parse(json: &str) -> Result<Teams, String> {
    let written: Written = serde_json::from_str(json).map_err(|error| error.to_string())?;
    let default = over(written.default, Limits::default());
    let namespaces = written.namespaces.into_iter().flatten();
    Ok(Teams {
        default,
        namespaces: (namespaces.map(|(name, limits)| (name, over(limits, default)))).collect(),
    })
}

fn over(written: Option<WrittenLimits>, default: Limits) -> Limits {
    let written = written.unwrap_or_default();
    Limits {
        max_priority: written.max_priority.unwrap_or(default.max_priority),
        max_gpus: written.max_gpus.or(default.max_gpus),
    }
}
