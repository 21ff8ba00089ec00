//! How an image's programs are to be run: the `config` object of the OCI image format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// A set of names, which the format writes as an object of empty objects.
type Set = BTreeMap<String, Map<String, Value>>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ImageConfig {
    pub env: Vec<String>,
    pub user: String,
    pub working_dir: String,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub shell: Vec<String>,
    pub labels: BTreeMap<String, String>,
    pub exposed_ports: Set,
    pub volumes: Set,
    pub stop_signal: String,
    pub healthcheck: Map<String, Value>,
    pub on_build: Vec<String>,
}

fn is_set(value: &Value) -> bool {
    !(value.is_null()
        || value == ""
        || value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(Map::is_empty))
}

impl ImageConfig {
    /// Parses an image's `config` object. Nulls count as empty, and unknown members are dropped.
    pub(crate) fn from_json(mut object: Map<String, Value>) -> serde_json::Result<Self> {
        for (name, members) in
            object.iter_mut().filter_map(|(name, value)| Some((name, value.as_object_mut()?)))
        {
            let nulls = members.values_mut().filter(|value| value.is_null());
            nulls.for_each(|value| {
                *value = if name == "Labels" { "".into() } else { Map::new().into() }
            });
        }
        object.retain(|_, value| is_set(value));
        serde_json::from_value(object.into())
    }

    pub fn to_json(&self) -> Value {
        let mut value = serde_json::json!(self);
        if let Some(object) = value.as_object_mut() {
            object.retain(|_, value| is_set(value));
        }
        value
    }

    /// Each member as JSON text, which is how a build result stores the config. [`Self::of`] reads it back.
    pub fn members(&self) -> BTreeMap<String, String> {
        let json = self.to_json();
        let members = json.as_object().into_iter().flatten();
        members.map(|(name, value)| (name.clone(), value.to_string())).collect()
    }

    pub fn of(tree: &mlb_store::PlacedTree) -> Option<Self> {
        let members = tree.image_config.as_ref()?.iter();
        let parsed = members.filter_map(|(name, json)| Some((name.clone(), json.parse().ok()?)));
        Self::from_json(parsed.collect()).ok()
    }

    pub fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        self.env.iter().filter_map(|entry| entry.split_once('='))
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables().filter(|(known, _)| *known == name).last().map(|(_, value)| value)
    }

    pub fn set_variable(&mut self, name: &str, value: &str) {
        let entry = format!("{name}={value}");
        match self.env.iter().rposition(|known| known.split('=').next() == Some(name)) {
            Some(position) => self.env[position] = entry,
            None => self.env.push(entry),
        }
    }
}
