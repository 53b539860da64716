//! The labels of the images that containers were made from. They are kept on disk, because a rebuild can remove an image
//! while its containers run, and without them nobody knows which labels are a container's own.

use std::{
    collections::{BTreeMap, HashSet},
    path::PathBuf,
};

use selvedge_files::Stored;
use serde::{Deserialize, Serialize};

use crate::labels::{self, Labels};

pub struct Images {
    /// None if it cannot be read, and so must not be written.
    file: Option<PathBuf>,
    known: Known,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Known {
    labels: BTreeMap<String, Labels>,
}

impl Stored for Known {
    const FORMAT: u32 = 1;
}

/// Podman leaves the algorithm out in some places.
pub fn digest(image: &str) -> &str {
    image.trim_start_matches("sha256:")
}

impl Images {
    pub fn open(file: PathBuf) -> Self {
        let known = Known::load(&file).inspect_err(|error| tracing::warn!("{error:#}"));
        Self { file: known.is_ok().then_some(file), known: known.ok().flatten().unwrap_or_default() }
    }

    pub fn get(&self, image: &str) -> Option<Labels> {
        self.known.labels.get(digest(image)).cloned()
    }

    pub fn insert(&mut self, image: &str, mut labels: Labels) {
        labels.retain(|key, _| labels::matters(key));
        self.known.labels.insert(digest(image).into(), labels);
        self.save();
    }

    /// Forgets all but those with these digests.
    pub fn retain(&mut self, used: &HashSet<&str>) {
        if self.known.labels.extract_if(.., |image, _| !used.contains(image.as_str())).count() > 0 {
            self.save();
        }
    }

    fn save(&self) {
        if let Some(file) = &self.file {
            let (known, path) = (self.known.clone(), file.clone());
            selvedge_files::deferred::write(file, move || known.save(&path));
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_a_release_wrote_opens_whole() {
        selvedge_files::samples::assert_opens_whole::<super::Known>("1/docker-images.json");
    }
}
