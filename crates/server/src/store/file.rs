//! Opens, verifies and creates the store's file.

use std::{
    fs::{self, File, Permissions},
    io::ErrorKind,
    ops::Bound,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use redb::{
    Builder, Database, DatabaseError, RepairSession, StorageBackend, StorageError, backends::FileBackend,
};
use selvedge_protocol::random;

use super::{
    damaged::Damaged,
    records::{Records, check_format},
};

/// redb verifies checksums only when it opens a file. The cache is large enough for the largest cluster and is
/// filled at that time, so later corruption on the disk is never read.
const CACHE_BYTES: usize = 1 << 30;

/// The progress that redb reports when the last commit has failed its checksums, and at no other time.
const ROLLING_BACK: f64 = 0.3;

/// Verifies every page. None if the file is missing or has no bytes.
pub fn open(path: &Path) -> Result<Option<Records>> {
    match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Ok(found) if found.is_file() && found.len() == 0 => return Ok(None),
        found => {
            let found = found.with_context(|| cannot_open(path))?;
            ensure!(found.is_file(), "the store {} is not a plain file", path.display());
        }
    }
    // Opening the file for writing modifies it, so it is verified read-only first. After a crash, though, it cannot
    // be read until redb has rolled back the unfinished commit.
    let is_verified = match builder().set_check_integrity_on_open(true).open_read_only(path) {
        Err(DatabaseError::RepairAborted) => false,
        opened => check_format(&opened.map_err(|error| explain(error, path))?, path).map(|()| true)?,
    };
    let file = File::options().read(true).write(true).open(path).with_context(|| cannot_open(path))?;
    let database = builder()
        .set_check_integrity_on_open(!is_verified)
        .create_with_backend(FileBackend::new(file.try_clone()?))
        .map_err(|error| explain(error, path))?;
    check_format(&database, path)?;
    make_private(&file, path);
    let records = Records::of(database, u64::from_ne_bytes(random()))?;
    records.read()?.scan("", |_, _, _| {})?;
    Ok(Some(records))
}

/// Creates an empty store. Call it only if `path` has no records. An existing file is replaced and not reused,
/// because another process may hold it open.
pub fn create(path: &Path) -> Result<Records> {
    let context = || format!("cannot create the store {}", path.display());
    if let Some(_lock) = lock_for_replacement(path)? {
        fs::remove_file(path).with_context(context)?;
    }
    let file = selvedge_files::create_private(path).with_context(context)?;
    let database = builder().create_with_backend(FileBackend::new(file.try_clone()?));
    // Another server that started at the same moment may have taken the file for an abandoned one.
    let is_ours = selvedge_files::is_named(&file, path);
    ensure!(is_ours && !matches!(database, Err(DatabaseError::DatabaseAlreadyOpen)), in_use(path));
    let records = database.map_err(Into::into).and_then(|new| Records::of(new, u64::from_ne_bytes(random())));
    let records = records.inspect_err(|_| _ = fs::remove_file(path)).with_context(context)?;
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    File::open(directory).and_then(|directory| directory.sync_all()).with_context(context)?;
    Ok(records)
}

/// Renames the file by adding `suffix`, and returns its new name.
pub fn set_aside(path: &Path, suffix: &str) -> Result<PathBuf> {
    let _lock = lock_for_replacement(path)?;
    let aside = path.with_added_extension(suffix);
    ensure!(aside.symlink_metadata().is_err(), "{} is in the way; move it", aside.display());
    fs::rename(path, &aside).with_context(|| format!("cannot rename {}", path.display()))?;
    Ok(aside)
}

/// Locks the file, so that no other server is using it while it is replaced. Returns None if there is no such file.
fn lock_for_replacement(path: &Path) -> Result<Option<FileBackend>> {
    let Ok(found) = path.symlink_metadata() else { return Ok(None) };
    ensure!(
        !found.is_symlink(),
        "{} is a symbolic link, and a new store is not created through one; \
         remove it, or give --store the path that it leads to",
        path.display()
    );
    let file = File::options().read(true).write(true).open(path).with_context(|| cannot_open(path))?;
    let backend = FileBackend::new(file);
    ensure!(!matches!(backend.try_lock_range(Bound::Unbounded, Bound::Unbounded), Ok(false)), in_use(path));
    Ok(Some(backend))
}

fn builder() -> Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES).set_repair_callback(|repair: &mut RepairSession| {
        if repair.progress() == ROLLING_BACK {
            tracing::warn!("the store's last write is incomplete, as after a power cut, and is dropped");
        }
    });
    builder
}

/// Removes other users' access. A file that was restored from a copy often has the default mode of new files.
fn make_private(file: &File, path: &Path) {
    if file.metadata().is_ok_and(|found| found.permissions().mode() & 0o077 != 0) {
        let outcome = match file.set_permissions(Permissions::from_mode(0o600)) {
            Ok(()) => "its mode is now 0600".into(),
            Err(error) => format!("cannot change its mode to 0600: {error}"),
        };
        tracing::warn!("{} holds the cluster's keys and was open to other users; {outcome}", path.display());
    }
}

fn explain(error: DatabaseError, path: &Path) -> anyhow::Error {
    let damaged = |cause: String| Damaged { store: path.display().to_string(), cause }.into();
    match error {
        DatabaseError::DatabaseAlreadyOpen => anyhow!(in_use(path)),
        DatabaseError::Storage(StorageError::Corrupted(cause)) => damaged(cause),
        // No release has written an older format of redb.
        DatabaseError::UpgradeRequired(_) => damaged("its header is not valid".into()),
        DatabaseError::Storage(StorageError::Io(error))
            if matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof) =>
        {
            damaged(format!("it is cut short, or is no store: {error}"))
        }
        error => anyhow!(error).context(cannot_open(path)),
    }
}

fn in_use(path: &Path) -> String {
    format!("another server is using the store {}; stop that one first", path.display())
}

fn cannot_open(path: &Path) -> String {
    format!("cannot open the store {}", path.display())
}

#[cfg(test)]
mod tests {
    use std::{io, os::unix::fs::FileExt};

    use super::{
        super::records::{FORMAT, META, Writes},
        *,
    };

    const PAGE: usize = 4096;

    fn some_writes(round: u64) -> Writes {
        let record =
            |number| (format!("key/{number}"), Some(format!("round {round} of {number:040}").into()));
        (0..300).map(record).collect()
    }

    fn contents(records: &Records) -> Writes {
        let mut found = Writes::new();
        let note = |key: &str, _, value: &[u8]| _ = found.insert(key.into(), Some(value.to_vec().into()));
        records.read().unwrap().scan("", note).unwrap();
        found
    }

    /// Returns two images of the file: after a crash some time after the last write, and after a clean stop.
    fn images(path: &Path) -> [Vec<u8>; 2] {
        let records = create(path).unwrap();
        for round in [1, 2] {
            records.write(round, &some_writes(round)).unwrap();
        }
        records.seal().unwrap();
        let crashed = fs::read(path).unwrap();
        drop(records);
        [crashed, fs::read(path).unwrap()]
    }

    #[test]
    fn a_damaged_file_is_refused_or_has_every_record_as_it_was_written() {
        let directory = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let path = &directory.path().join("store.redb");
        for image in images(path) {
            let is_refused = |bytes: &[u8]| {
                fs::write(path, bytes).unwrap();
                match open(path) {
                    Ok(records) => assert!(contents(&records.unwrap()) == some_writes(2)),
                    Err(error) if error.is::<Damaged>() => return true,
                    Err(error) => panic!("{error:#}"),
                }
                false
            };
            let changed = |change: &dyn Fn(&mut [u8])| {
                let mut bytes = image.clone();
                change(&mut bytes);
                is_refused(&bytes)
            };
            assert!(!is_refused(&image));
            for length in [1, 100, PAGE, 2 * PAGE + 1] {
                assert!(is_refused(&image[..length]), "cut to {length}");
            }
            // The header and its two commit slots.
            for offset in (0..320).step_by(3) {
                changed(&|bytes| bytes[offset] ^= 1);
            }
            for (number, page) in image.chunks(PAGE).enumerate().filter(|(_, page)| *page != [0; PAGE]) {
                let zeroed = changed(&|bytes| bytes[number * PAGE..][..PAGE].fill(0));
                if let Some(offset) = page.windows(7).position(|text| text == b"round 2") {
                    assert!(zeroed && changed(&|bytes| bytes[number * PAGE + offset] ^= 1), "page {number}");
                }
            }
        }
    }

    #[test]
    fn damage_after_the_start_is_not_served() {
        let directory = tempfile::tempdir().unwrap();
        let path = &directory.path().join("store.redb");
        let [_, image] = images(path);
        let records = open(path).unwrap().unwrap();
        File::options().write(true).open(path).unwrap().write_all_at(&vec![0; image.len()], 0).unwrap();
        assert!(contents(&records) == some_writes(2));
    }

    #[test]
    fn a_newer_store_is_refused_and_keeps_every_byte() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("store.redb");
        drop(create(&path).unwrap());
        let database = Database::open(&path).unwrap();
        let write = database.begin_write().unwrap();
        write.open_table(META).unwrap().insert("format", u64::from(FORMAT) + 1).unwrap();
        write.commit().unwrap();
        drop(database);

        let before = fs::read(&path).unwrap();
        let error = open(&path).err().unwrap().to_string();
        assert!(error.contains("format version 2"), "{error}");
        assert!(fs::read(&path).unwrap() == before);
    }

    #[test]
    fn a_file_that_is_no_store_is_left_alone() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("notes.txt");
        fs::write(&path, "my notes").unwrap();
        assert!(open(&path).is_err());
        assert_eq!(fs::read(&path).unwrap(), b"my notes");
    }

    #[test]
    fn a_new_store_is_a_new_private_file() {
        let directory = tempfile::tempdir().unwrap();
        let path = &directory.path().join("store.redb");
        let link = &directory.path().join("link");
        fs::write(path, "").unwrap();
        fs::set_permissions(path, Permissions::from_mode(0o666)).unwrap();
        std::os::unix::fs::symlink(path, link).unwrap();
        assert!(create(link).err().unwrap().to_string().contains("symbolic link"));

        let held_open = File::open(path).unwrap();
        let records = create(path).unwrap();
        records.write(1, &some_writes(1)).unwrap();
        assert_eq!(io::read_to_string(held_open).unwrap(), "");
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        for refused in [create(path).err(), set_aside(path, "old").err()] {
            assert!(refused.unwrap().to_string().contains("another server"));
        }
    }
}
