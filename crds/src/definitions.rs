//! Turns the derived schemas into the definitions that the chart installs.

use kube::CustomResourceExt;
use serde_json::{Value, json};

use crate::rules::Schema;
use crate::{Gpu, InferenceJob, InferenceRuntime, InferenceTask, columns, rules};

/// Each `CustomResourceDefinition`, as JSON.
pub fn definitions() -> [Value; 4] {
    [
        definition::<InferenceJob>(columns::job(), rules::job),
        definition::<InferenceTask>(columns::task(), rules::task),
        definition::<Gpu>(columns::gpu(), rules::gpu),
        definition::<InferenceRuntime>(columns::runtime(), rules::runtime),
    ]
}

fn definition<K: CustomResourceExt>(columns: Vec<Value>, add_rules: fn(&mut Schema)) -> Value {
    let mut crd = json!(K::crd());
    // Deleting a definition deletes its objects, and users' jobs must outlive an uninstall.
    crd["metadata"]["annotations"] = json!({"helm.sh/resource-policy": "keep"});
    let version = &mut crd["spec"]["versions"][0];
    version["additionalPrinterColumns"] = columns.into();
    let root = &mut version["schema"]["openAPIV3Schema"];
    tidy(root);
    add_rules(&mut Schema(root));
    crd
}

fn tidy(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else {
        return;
    };
    // The API server knows no unsigned formats, and warns of each.
    if keywords.get("type") == Some(&json!("integer")) {
        keywords.insert("format".to_owned(), json!("int64"));
    }
    // Without `nullable` a null is dropped, so `temperature:` with no value means the default.
    keywords.shift_remove("nullable");
    if let Some(Value::Array(choices)) = keywords.get_mut("enum") {
        choices.retain(|choice| !choice.is_null());
    }
    // `kubectl explain` wraps lines itself.
    if let Some(Value::String(description)) = keywords.get_mut("description") {
        *description = description.replace('\n', " ");
    }
    if let Some(items) = keywords.get_mut("items") {
        tidy(items);
    }
    if let Some(Value::Object(properties)) = keywords.get_mut("properties") {
        properties.values_mut().for_each(tidy);
    }
}
