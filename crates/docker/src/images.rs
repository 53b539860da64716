//! Caches the labels of the images that containers were created from. They are needed to tell a container's own labels
//! from inherited ones. The cache is on disk, because a rebuild can remove an image while its containers still run.

use std::{
    collections::{BTreeMap, HashSet},
    path::PathBuf,
};

use selvedge_files::Stored;
use serde::{Deserialize, Serialize};

use crate::labels::{self, Labels};

pub struct Images {
    /// None if the existing file could not be read, in which case it must not be overwritten.
    file: Option<PathBuf>,
    cache: Cache,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Cache {
    labels: BTreeMap<String, Labels>,
}

impl Stored for Cache {
    const FORMAT: u32 = 1;
}

/// Strips the `sha256:` prefix, which Podman omits in some places.
pub fn digest(image: &str) -> &str {
    image.trim_start_matches("sha256:")
}

impl Images {
    pub fn open(file: PathBuf) -> Self {
        let cache = Cache::load(&file).inspect_err(|error| tracing::warn!("{error:#}"));
        Self { file: cache.is_ok().then_some(file), cache: cache.ok().flatten().unwrap_or_default() }
    }

    pub fn get(&self, image: &str) -> Option<Labels> {
        self.cache.labels.get(digest(image)).cloned()
    }

    pub fn insert(&mut self, image: &str, mut labels: Labels) {
        labels.retain(|key, _| labels::is_relevant(key));
        self.cache.labels.insert(digest(image).into(), labels);
        self.save();
    }

    /// Forgets every image whose digest is not in `used`.
    pub fn retain(&mut self, used: &HashSet<&str>) {
        if self.cache.labels.extract_if(.., |image, _| !used.contains(image.as_str())).count() > 0 {
            self.save();
        }
    }

    fn save(&self) {
        if let Some(file) = &self.file {
            let cache = self.cache.clone();
            let path = file.clone();
            selvedge_files::deferred::write(file, move || cache.save(&path));
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_released_file_loads_without_loss() {
        selvedge_files::samples::assert_loads_without_loss::<super::Cache>("1/docker-images.json");
    }
}
