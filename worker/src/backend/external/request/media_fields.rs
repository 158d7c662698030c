//! Finds every field of a body that a server would take for a URL.
//!
//! Servers go by a field's name, whatever the `type` beside it says, and they accept such fields on
//! every endpoint. So the whole body is searched, except for what is known to be only data.

use serde_json::{Map, Value};
use warmset_openai::Rejection;

/// Each holds a URL, or an object with a `url`. The second word is the kind of file.
const URL_FIELDS: [(&str, &str); 6] = [
    ("image_url", "image"),
    ("audio_url", "audio"),
    ("input_audio", "audio"),
    ("video_url", "video"),
    ("input_video", "video"),
    ("file_url", "application"),
];
/// The top-level fields that hold schemas and labels.
const DATA_FIELDS: [&str; 7] = [
    "tools",
    "functions",
    "response_format",
    "text",
    "structured_outputs",
    "chat_template_kwargs",
    "metadata",
];

pub struct Field<'a> {
    /// Such as `messages[0].content[1].image_url.url`.
    pub path: String,
    pub url: &'a mut String,
    kind: &'static str,
}

impl Field<'_> {
    /// What goes before a file's base64 here. Inline audio is the one kind that is not a data URL.
    pub fn prefix(&self) -> String {
        if self.path.ends_with("input_audio.data") {
            return String::new();
        }
        format!("data:{};base64,", self.media_type())
    }

    /// Servers tell a file's format from its bytes, so this only has to be plausible.
    fn media_type(&self) -> String {
        let name = self.url.split('?').next().unwrap_or_default();
        let extension = name.rsplit_once('.').unwrap_or_default().1.to_lowercase();
        let subtype = match extension.as_str() {
            "jpg" => "jpeg",
            "mp3" => "mpeg",
            known @ ("png" | "jpeg" | "webp" | "gif" | "bmp" | "tiff" | "wav" | "flac" | "ogg"
            | "mp4" | "webm" | "pdf") => known,
            _ => "octet-stream",
        };
        format!("{}/{subtype}", self.kind)
    }
}

/// The fields whose URL is not a data URL.
pub fn with_files(body: &mut Map<String, Value>) -> Result<Vec<Field<'_>>, Rejection> {
    let mut found = Vec::new();
    for (name, value) in body {
        if !DATA_FIELDS.contains(&name.as_str()) {
            search(name.clone(), kind_of(name), value, &mut found)?;
        }
    }
    Ok(found)
}

fn kind_of(name: &str) -> Option<&'static str> {
    let field = URL_FIELDS.iter().find(|(own, _)| *own == name);
    field.map(|(_, kind)| *kind)
}

/// `kind` is set if a string in this place is a URL.
fn search<'a>(
    path: String,
    kind: Option<&'static str>,
    value: &'a mut Value,
    found: &mut Vec<Field<'a>>,
) -> Result<(), Rejection> {
    match (value, kind) {
        (Value::String(url), Some(kind)) if !url.starts_with("data:") => {
            found.push(Field { path, url, kind });
        }
        (Value::Array(items), _) => {
            let may_hold_url = |(_, item): &(usize, &mut Value)| {
                kind.is_some() || item.is_object() || item.is_array()
            };
            for (index, item) in items.iter_mut().enumerate().filter(may_hold_url) {
                search(format!("{path}[{index}]"), kind, item, found)?;
            }
        }
        (Value::Object(fields), _) => {
            if fields.get("image_pil").is_some_and(|it| !it.is_null()) {
                let why = "has 'image_pil', which is not supported; use 'image_url'";
                return Err(Rejection::param("unsupported_parameter", path, why));
            }
            // vLLM would reuse whichever file had this id first, even that of another job.
            if fields.keys().any(|name| kind_of(name).is_some()) {
                fields.shift_remove("uuid");
            }
            for (name, value) in fields.iter_mut().filter(|(name, _)| *name != "tool_calls") {
                // Base64 has no colon.
                let is_url = name == "url"
                    || (name == "data" && value.as_str().is_some_and(|it| it.contains(':')));
                let kind = kind_of(name).or(kind.filter(|_| is_url));
                // A path may reach the job's status, so it has no name that the line made up.
                let is_known = kind.is_some() || name == "content" || name == "output";
                let name = if is_known { name.as_str() } else { "_" };
                search(format!("{path}.{name}"), kind, value, found)?;
            }
        }
        _ => {}
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn inline_audio_is_bare_base64_and_other_files_are_data_urls() {
        let parts = json!([
            {"input_audio": {"data": "s3://bucket/a.wav", "format": "wav"}},
            {"audio_url": {"url": "a.wav"}},
        ]);
        let mut body = json!({"messages": [{"content": parts}]});
        let fields = with_files(body.as_object_mut().unwrap()).ok().unwrap();
        let prefixes: Vec<_> = fields.iter().map(Field::prefix).collect();
        assert_eq!(prefixes, ["", "data:audio/wav;base64,"]);
    }
}
