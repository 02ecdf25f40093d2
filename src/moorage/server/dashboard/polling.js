// For a page that asks the API itself: one question at a time, and no more than one in so many ms.

export function polling(ms, ask) {
  let [isAsking, isOwed, next] = [false, false, 0];
  return async function poll(now = false) {
    if (isAsking) return void (isOwed ||= now);
    if (!now && performance.now() < next) return;
    [isAsking, isOwed, next] = [true, false, performance.now() + ms];
    await ask().finally(() => (isAsking = false));
    if (isOwed) await poll(true);
  };
}
