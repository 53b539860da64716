//! State files. They are private to their owner, are replaced atomically, and carry a format version. A file that a
//! newer release wrote is rejected and left untouched.

pub mod deferred;
mod draft;
#[cfg(feature = "samples")]
pub mod samples;
mod text;
mod watch;

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, BufRead, BufReader, ErrorKind, Read},
    os::unix::fs::DirBuilderExt,
    path::Path,
};

use anyhow::{Context, Result, anyhow, bail, ensure};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::draft::Draft;
pub use crate::{
    draft::{create_private, is_named},
    text::decode_text,
    watch::{WatchFlags, watch},
};

/// The default directory for state that must survive a reboot.
pub const STATE_DIR: &str = "/var/lib/selvedge";
/// The default directory for state that must not survive a reboot.
pub const RUN_DIR: &str = "/run/selvedge";

/// A JSON object that is kept in a file of its own.
pub trait Stored: Serialize + DeserializeOwned {
    /// The format version. Increase it when an older release could no longer read the file correctly.
    const FORMAT: u32;

    /// A larger file is neither read nor written.
    const MAX_BYTES: u64 = 256 << 20;

    /// The version that is written. It may be lower than `FORMAT` while an older release would read this value correctly.
    fn format(&self) -> u32 {
        Self::FORMAT
    }

    /// Returns None if the file does not exist.
    fn load(path: &Path) -> Result<Option<Self>> {
        open(path)?.map(|file| decode(&file, path)).transpose()
    }

    /// Loads the last complete [draft](Self::draft) if there is one, or else the file. Nothing is written.
    fn load_latest(path: &Path) -> Result<Option<Self>> {
        let saved = Self::load(path)?;
        Ok(Draft::find(path).and_then(|draft| decode(draft.file(), path).ok()).or(saved))
    }

    fn save(&self, path: &Path) -> Result<()> {
        replace(path, &encode(self).with_context(|| cannot_write(path))?, 0o600)
    }

    /// Saves the value to a temporary file, without `fsync`. The draft survives a crash of the process, and also a
    /// power cut once it is [committed](Self::commit).
    fn draft(&self, path: &Path) -> Result<()> {
        Self::commit(path)?;
        Draft::write(path, &encode(self)?).map(drop).with_context(|| cannot_write(path))
    }

    /// Renames the last [draft](Self::draft) into place if it is complete, and returns its value.
    fn commit(path: &Path) -> Result<Option<Self>> {
        let Some(draft) = Draft::find(path) else { return Ok(None) };
        let Ok(drafted) = decode(draft.file(), path) else { return Ok(None) };
        draft.put_in_place(0o600).map(|()| Some(drafted)).with_context(|| cannot_write(path))
    }
}

fn decode<T: Stored>(file: &File, path: &Path) -> Result<T> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }

    // serde's error quotes the invalid value, which can be of any length.
    let damaged = |error: &dyn std::fmt::Display| {
        anyhow!("{} is damaged: {:.200}", path.display(), error.to_string().replace(char::is_control, " "))
    };
    // A device such as /dev/zero is refused at its first byte, and not at the limit.
    let mut reader = BufReader::new(file);
    let start = reader.fill_buf().with_context(|| cannot_read(path))?.trim_ascii_start();
    if start.first().is_some_and(|&byte| byte != b'{') {
        return Err(damaged(&"it is not a JSON object"));
    }
    let bytes = read_to_limit(reader, path, T::MAX_BYTES)?;
    let header: Header = serde_json::from_slice(&bytes).map_err(|error| damaged(&error))?;
    check_format(path, header.format, T::FORMAT)?;
    serde_json::from_slice(&bytes).map_err(|error| damaged(&error))
}

fn encode<T: Stored>(content: &T) -> Result<Vec<u8>> {
    #[derive(Serialize)]
    struct Versioned<'a, T> {
        format: u32,
        #[serde(flatten)]
        content: &'a T,
    }

    let bytes = serde_json::to_vec_pretty(&Versioned { format: content.format(), content })?;
    ensure!(bytes.len() as u64 <= T::MAX_BYTES, "it would be over the limit of {} MiB", T::MAX_BYTES >> 20);
    Ok(bytes)
}

pub fn check_format(path: &Path, found: u32, known: u32) -> Result<()> {
    if found > known {
        bail!(
            "{} has format version {found}, and this release knows only up to {known}; \
             it was left untouched: run the newer release that wrote it",
            path.display()
        );
    }
    Ok(())
}

fn open(path: &Path) -> Result<Option<File>> {
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some).with_context(|| cannot_read(path)),
    }
}

/// Reads a file of up to 1 GiB. Returns None if it does not exist.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    read_at_most(path, 1 << 30)
}

/// Returns None if the file does not exist. It may be a pipe: endless input is rejected at the `limit`.
pub fn read_at_most(path: &Path, limit: u64) -> Result<Option<Vec<u8>>> {
    open(path)?.map(|file| read_to_limit(BufReader::new(&file), path, limit)).transpose()
}

fn read_to_limit(mut reader: BufReader<&File>, path: &Path, limit: u64) -> Result<Vec<u8>> {
    let too_large =
        || format!("{} is over the limit of {} MiB; is it the right file?", path.display(), limit >> 20);
    let size = reader.get_ref().metadata().with_context(|| cannot_read(path))?.len();
    ensure!(size <= limit, too_large());
    let mut bytes = Vec::with_capacity(size as usize);
    reader.by_ref().take(limit).read_to_end(&mut bytes).with_context(|| cannot_read(path))?;
    ensure!(reader.fill_buf().with_context(|| cannot_read(path))?.is_empty(), too_large());
    Ok(bytes)
}

/// Replaces a file atomically: after a crash or a power cut, `path` has either its old or its new content. The result
/// is always a new inode, so a process that had the old file open cannot read the new content. A full disk is not an
/// error if the file already has this content and mode.
pub fn replace(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    let is_full =
        |error: &io::Error| matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
    match Draft::write(path, content).and_then(|draft| draft.put_in_place(mode)) {
        Err(error) if is_full(&error) && holds(path, content, mode) => Ok(()),
        result => result.with_context(|| cannot_write(path)),
    }
}

/// Whether `path` is a regular file of this user, with exactly this content and mode.
pub fn holds(path: &Path, content: &[u8], mode: u32) -> bool {
    let Some(file) = draft::open_own(path, mode) else { return false };
    let mut found = Vec::new();
    file.take(content.len() as u64 + 1).read_to_end(&mut found).is_ok() && found == content
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// Returns whether the file existed.
pub fn remove(path: &Path) -> Result<bool> {
    _ = fs::remove_file(draft::path_for(path));
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        result => result.map(|()| true).with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// Creates a directory and its parents. An existing directory keeps its permissions.
pub fn create_directory(path: &Path, mode: u32) -> Result<()> {
    (DirBuilder::new().recursive(true).mode(mode).create(path))
        .with_context(|| format!("cannot create {}", path.display()))
}

/// Locks a directory until the returned file is closed or the process exits. Returns None if another process holds the
/// lock.
pub fn lock(directory: &Path) -> Result<Option<File>> {
    let context = || format!("cannot lock {}", directory.display());
    let file = File::open(directory).with_context(context)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error).with_context(context),
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::Write,
        os::unix::fs::{PermissionsExt, symlink},
    };

    use super::{draft::path_for as draft_of, *};

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Note {
        text: String,
    }

    impl Stored for Note {
        const FORMAT: u32 = 1;
        const MAX_BYTES: u64 = 1 << 20;
    }

    #[test]
    fn a_secret_is_never_written_to_a_file_that_was_there_before() {
        let plantings: [fn(&Path, &Path) -> io::Result<()>; 2] =
            [|target, link| symlink(target, link), |target, link| fs::hard_link(target, link)];
        for plant in plantings {
            let directory = tempfile::tempdir().unwrap();
            let path = &directory.path().join("note.json");
            let other = &directory.path().join("other");
            fs::write(other, "untouched").unwrap();
            plant(other, path).unwrap();
            plant(other, &draft_of(path)).unwrap();
            Note { text: "secret".into() }.save(path).unwrap();
            assert_eq!(fs::read_to_string(other).unwrap(), "untouched");
            assert_eq!(fs::symlink_metadata(path).unwrap().permissions().mode(), 0o100600);
        }
    }

    #[test]
    fn a_draft_that_others_could_open_is_neither_committed_nor_reused() {
        let directory = tempfile::tempdir().unwrap();
        let path = &directory.path().join("note.json");
        let planted = r#"{"format": 1, "text": "planted"}"#;
        fs::write(draft_of(path), planted).unwrap();
        fs::set_permissions(draft_of(path), fs::Permissions::from_mode(0o666)).unwrap();
        let held_open = File::open(draft_of(path)).unwrap();
        held_open.lock().unwrap();

        assert_eq!(Note::commit(path).unwrap(), None);
        Note { text: "secret".into() }.save(path).unwrap();
        assert_eq!(io::read_to_string(held_open).unwrap(), planted);
    }

    #[test]
    fn a_huge_or_endless_file_is_refused_and_none_is_written() {
        let directory = tempfile::tempdir().unwrap();
        let path = &directory.path().join("note.json");
        let error_of = |path: &Path| format!("{:#}", Note::load(path).unwrap_err());
        assert!(error_of("/dev/zero".as_ref()).contains("not a JSON object"));
        assert!(read_at_most("/dev/zero".as_ref(), 1 << 20).unwrap_err().to_string().contains("1 MiB"));

        assert!(Note { text: "x".repeat(1 << 20) }.save(path).is_err() && !path.exists());
        let mut file = File::create(path).unwrap();
        write!(file, r#"{{"format": "{}"}}"#, "x".repeat(100_000)).unwrap();
        assert!(error_of(path).len() < 400);
        file.set_len(3 << 30).unwrap();
        assert!(error_of(path).contains("over the limit of 1 MiB"));
    }

    #[test]
    fn a_saved_file_loads_and_is_private() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("note.json");
        assert_eq!(Note::load(&path).unwrap(), None);
        let note = Note { text: "hello".into() };
        note.save(&path).unwrap();
        assert_eq!(Note::load(&path).unwrap(), Some(note));
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    }

    #[test]
    fn only_a_complete_draft_is_committed() {
        let directory = tempfile::tempdir().unwrap();
        let path = &directory.path().join("note.json");
        let [first, second] = ["first", "second"].map(|text| Note { text: text.into() });
        first.draft(path).unwrap();
        assert_eq!(Note::load(path).unwrap(), None);
        second.draft(path).unwrap();

        let whole = fs::read(draft_of(path)).unwrap();
        for length in 0..whole.len() {
            fs::write(draft_of(path), &whole[..length]).unwrap();
            assert_eq!(Note::commit(path).unwrap(), None);
            assert_eq!(Note::load(path).unwrap().as_ref(), Some(&first));
        }
        fs::write(draft_of(path), whole).unwrap();
        assert_eq!(Note::load_latest(path).unwrap().as_ref(), Some(&second));
        assert_eq!(Note::commit(path).unwrap().as_ref(), Some(&second));
        assert_eq!(Note::load(path).unwrap(), Some(second));
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    }

    #[test]
    fn writers_that_race_leave_one_whole_file_and_no_draft() {
        let directory = tempfile::tempdir().unwrap();
        let path = &directory.path().join("plugin");
        fs::write(draft_of(path), [9; 5000]).unwrap();
        std::thread::scope(|scope| {
            for byte in 0..4 {
                scope.spawn(move || {
                    for _ in 0..20 {
                        replace(path, &[byte; 4000], 0o755).unwrap();
                        let found = fs::read(path).unwrap();
                        assert_eq!(found, [found[0]; 4000]);
                    }
                });
            }
        });
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    }

    #[test]
    fn a_newer_format_is_named_even_when_the_rest_is_unreadable() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("note.json");
        fs::write(&path, r#"{"format": 2, "text": ["a new shape"]}"#).unwrap();
        let error = Note::load(&path).unwrap_err().to_string();
        assert!(error.contains("format version 2") && error.contains("note.json"), "{error}");
    }
}
