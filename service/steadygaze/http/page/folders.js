// The files of a drop, with each folder replaced by the pictures at any depth of it.

const MOST_FROM_FOLDERS = 200;
// A browser gives no type to some formats, and a file without a suffix may be a picture.
const UNTYPED_PICTURE = /\.(hei[cf]s?|hif|avifs?|tiff?)$|^[^.]*$/i;

async function visibleIn(folder) {
  const [reader, entries] = [folder.createReader(), []];
  // A reader gives some entries at a time, and then none.
  for (let some; (some = await new Promise(reader.readEntries.bind(reader))).length; ) entries.push(...some);
  return entries.filter(({ name }) => !/^(\.|__MACOSX)/.test(name)).sort((one, other) => one.name.localeCompare(other.name, "en", { numeric: true }));
}

async function* picturesBelow(entry, notes) {
  try {
    if (entry.isDirectory) {
      for (const inner of await visibleIn(entry)) yield* picturesBelow(inner, notes);
    } else {
      const file = await new Promise(entry.file.bind(entry));
      if (file.type.startsWith("image/") || UNTYPED_PICTURE.test(file.name)) yield file;
    }
  } catch {
    notes.add("Some of the folder could not be read.");
  }
}

// `note` tells the user of anything that was left out.
export async function dropped(transfer) {
  // The browser empties `transfer` at the first await.
  const items = [...transfer.items].filter(({ kind }) => kind === "file").map((item) => [item.getAsFile(), item.webkitGetAsEntry()]);
  const [files, notes] = [[], new Set()];
  let found = 0;
  for (const [file, entry] of items) {
    if (!entry?.isDirectory) {
      if (file) files.push(file);
      continue;
    }
    const before = found;
    for await (const picture of picturesBelow(entry, notes)) {
      if (++found > MOST_FROM_FOLDERS) {
        notes.add(`Only the first ${MOST_FROM_FOLDERS} pictures were taken. For more, use steadygaze classify.`);
        break;
      }
      files.push(picture);
    }
    if (found === before) notes.add(`No pictures were found in ${entry.name}.`);
  }
  return { files, note: [...notes].join(" ") };
}
